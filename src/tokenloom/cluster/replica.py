"""One whole server, without its socket and its keys, as a Ray Serve replica."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from starlette.types import Message, Scope

from tokenloom.api.app import create_routes
from tokenloom.api.responses.store import Stored
from tokenloom.api.settings import ServerSettings
from tokenloom.backends.runtime import current_runtime
from tokenloom.cluster.lending import BorrowedResponses
from tokenloom.cluster.routing import id_tag
from tokenloom.errors import EngineError
from tokenloom.logs import set_up_logging
from tokenloom.serving.catalog import Catalog
from tokenloom.serving.registry import ModelRegistry


class Replica:
    """A Ray Serve deployment. `memory_limit` is its share, in bytes, of a machine that holds others too."""

    def __init__(self, index: int, catalog: Catalog, settings: ServerSettings, memory_limit: int | None) -> None:
        ledger = current_runtime().memory
        if memory_limit is not None:
            ledger.process_limit = memory_limit
            ledger.num_processes = settings.replicas or 1
        set_up_logging(settings.log_level, settings.log_json)
        self._registry = ModelRegistry(catalog, settings.max_loaded_models)
        for name in settings.preloaded(catalog.named):
            self._registry.preload(lambda share: None, name)
        self._app = create_routes(self._registry, settings)
        self._id_tag = id_tag(index)
        self._version = 0

    async def check_health(self) -> None:
        if (health := self._registry.health()) != "ok":
            raise EngineError(f"the replica's engine has {health}")

    async def ping(self, catalog: Catalog, version: int) -> bool:
        """Whether it can serve. It takes the catalog if that is newer than its own."""
        if version > self._version:
            self._version = version
            await self._registry.directory.replace_catalog(catalog)
        self._registry.watch_expiry()
        return self._registry.health() == "ok"

    async def relay(self, scope: Scope, body: bytes, stored: Mapping[str, Stored]) -> AsyncIterator[Message]:
        """An acknowledgement, then the application's messages and its changes to the store. Cancelling is a hang-up."""
        outbox: asyncio.Queue[Message] = asyncio.Queue(4)
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        store = BorrowedResponses(stored, self._id_tag)

        async def run() -> None:
            with contextlib.suppress(Exception):  # the application has logged it, and answered with a 500
                await self._app({**scope, "store": store}, inbox.get, outbox.put)
            await outbox.put({})

        task = asyncio.create_task(run())
        try:
            yield {"type": "accepted"}
            while message := await outbox.get():
                while store.changes:
                    yield {"type": "stored", "change": store.changes.popleft()}
                yield message
        finally:
            task.cancel()
