"""The one address: it checks keys, picks a replica, and passes its answer on."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.api.access import Access
from tokenloom.api.bodies import parse_body, receive_body, until_hang_up
from tokenloom.api.errors import HttpError, classify
from tokenloom.api.keys import Keys
from tokenloom.api.protocols import protocol_for
from tokenloom.api.responses.store import ResponseStore, Stored
from tokenloom.api.settings import ServerSettings
from tokenloom.cluster.lending import Loan
from tokenloom.cluster.link import PATIENCE_SECONDS, ReplicaLink
from tokenloom.cluster.routing import ReplicaRouter, author_of, prefix_hashes
from tokenloom.errors import RequestError
from tokenloom.logs import set_up_logging
from tokenloom.serving.catalog import Catalog

log = logging.getLogger(__name__)

_PASSED_ON = ("type", "http_version", "method", "scheme", "path", "query_string", "caller", "needs_key")
_RETRY_SOON = {"Retry-After": "5"}


class _Delegation(Response):
    """Ray Serve runs a response as an ASGI application, which gives ours the whole exchange."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Gateway:
    """A Ray Serve deployment. `slack` is how far a replica's load may rise before it loses its conversations.

    It serves nothing until `configure` has been called. If keys came with its arguments, Ray would bring a revoked one
    back whenever it started the gateway again.
    """

    def __init__(self, replicas: Sequence[Any], settings: ServerSettings, slack: int) -> None:
        set_up_logging(settings.log_level, settings.log_json)
        self._handles = replicas
        self._settings = settings
        self._router = ReplicaRouter(len(replicas), slack, settings.routing == "prefix")
        self._store = ResponseStore(settings.max_stored_bytes, settings.max_stored_seconds)
        self._links: list[ReplicaLink] = []
        self._app: Access | None = None

    async def configure(self, catalog: Catalog, keys: Keys, version: int) -> None:
        """The launcher calls it over and over. `version` grows with each reload."""
        if self._app is not None and version <= self._latest[1]:
            return
        self._latest: tuple[Catalog, int] = (catalog, version)
        self._app = Access(self._handle, keys, self._settings)
        if not self._links:
            self._links = [ReplicaLink(*each, lambda: self._latest) for each in enumerate(self._handles)]

    async def __call__(self, request: HttpRequest) -> Response:
        if self._app is None:
            starting = HttpError(503, "the gateway is starting", headers=dict(_RETRY_SOON))
            return protocol_for(request.scope["path"]).error_response(starting)
        return _Delegation(self._app)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await receive_body(HttpRequest(scope, receive), self._settings)
            if scope["path"] == "/metrics":
                await Response(await self._metrics(scope), media_type=CONTENT_TYPE_PLAIN_0_0_4)(scope, receive, send)
            else:
                await until_hang_up(receive, self._forward(scope, data, send))
        except Exception as error:
            await protocol_for(scope["path"]).error_response(classify(error))(scope, receive, send)

    def _inspect(self, scope: Scope, data: bytes) -> tuple[int | None, list[bytes], Loan]:
        try:
            body = parse_body(data, self._settings) if data else {}
        except RequestError:  # a replica will say what is wrong with it
            body = {}
        owner = scope["caller"].owner
        return author_of(body), prefix_hashes(owner, body), Loan(self._store, owner, scope["path"], body)

    async def _forward(self, scope: Scope, data: bytes, send: Send) -> None:
        author, hashes, loan = await asyncio.to_thread(self._inspect, scope, data)
        untried = list(self._links)
        while healthy := [link.index for link in untried if link.is_up]:
            link = self._links[
                author if author in healthy and author is not None else self._router.pick(hashes, healthy)
            ]
            untried.remove(link)
            async with self._call(link, scope, data, loan.copies) as messages:
                if messages is not None:
                    return await self._pass_on(link, messages, loan, scope["path"], send)
        raise HttpError(503, "no replica is available", headers=dict(_RETRY_SOON))

    @contextlib.asynccontextmanager
    async def _call(
        self, link: ReplicaLink, scope: Scope, data: bytes, stored: Mapping[str, Stored]
    ) -> AsyncIterator[AsyncIterator[Message] | None]:
        """Gives None if the replica does not take the request."""
        headers = [(b"host", b"replica"), *(pair for pair in scope["headers"] if pair[0] == b"accept")]
        inner = {name: scope.get(name) for name in _PASSED_ON} | {"headers": headers, "root_path": ""}
        messages = link.handle.options(stream=True).relay.remote(inner, data, stored)
        self._router.load[link.index] += 1
        try:
            accepted = asyncio.ensure_future(anext(messages))
            await asyncio.wait([accepted], timeout=PATIENCE_SECONDS)
            taken = accepted.done() and not accepted.cancelled() and accepted.exception() is None
            if not taken:
                accepted.cancel()
                link.suspect()
            yield messages if taken else None
        finally:
            self._router.load[link.index] -= 1
            messages.cancel()

    async def _pass_on(
        self, link: ReplicaLink, messages: AsyncIterator[Message], loan: Loan, path: str, send: Send
    ) -> None:
        protocol = protocol_for(path)
        framing = protocol.framing
        has_started = False
        num_chunks = 0
        try:
            async with link.while_it_answers():
                async for message in messages:
                    if message["type"] == "stored":
                        loan.apply(message["change"])
                        continue
                    has_started = True
                    body = message.get("body", b"")
                    if body != framing.keep_alive:
                        num_chunks += body.count(framing.separator)
                    await send(message)
        except Exception as error:
            log.warning("Replica %d failed in mid-request: %s", link.index, type(error).__name__)
            link.suspect()
            failure = HttpError(502, "the replica that was answering has failed")
            if not has_started:
                raise failure from None
            last = framing.frame(protocol.error_chunk(failure), num_chunks) + framing.end
            await send({"type": "http.response.body", "body": last})

    async def _metrics(self, scope: Scope) -> bytes:
        """Every replica's, each with a `replica` label."""
        families: dict[str, Metric] = {}
        for link in [link for link in self._links if link.is_up]:
            text = b""
            async with self._call(link, scope, b"", {}) as messages:
                with contextlib.suppress(TimeoutError):
                    async with link.while_it_answers():
                        text = b"".join([each.get("body", b"") async for each in messages]) if messages else b""
            for family in text_string_to_metric_families(text.decode()):
                samples = [
                    sample._replace(labels={**sample.labels, "replica": str(link.index)}) for sample in family.samples
                ]
                families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                ).samples += samples
        return generate_latest(SimpleNamespace(collect=families.values))
