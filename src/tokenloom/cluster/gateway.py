"""The one address: it checks keys, picks a replica, and passes its answer on."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.api.access import read_keys
from tokenloom.api.app import guarded
from tokenloom.api.bodies import parse_body, receive_body, until_hang_up
from tokenloom.api.errors import HttpError, classify
from tokenloom.api.protocols import protocol_for
from tokenloom.api.settings import ServerSettings
from tokenloom.cluster.routing import ReplicaRouter, holder_of, prefix_hashes
from tokenloom.errors import RequestError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0  # Ray holds a call to a dead replica until it is back; we try another instead
_PING_SECONDS = 1.0
_PASSED_ON = ("type", "http_version", "method", "scheme", "path", "query_string", "owner")


class _Delegation(Response):
    """Ray Serve runs a response as an ASGI application, which gives ours the whole exchange."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Gateway:
    """A Ray Serve deployment. `slack` is how far a replica's load may rise before it loses its conversations."""

    def __init__(self, replicas: Sequence[Any], settings: ServerSettings, slack: int) -> None:
        self._replicas = replicas
        self._settings = settings
        self._router = ReplicaRouter(len(replicas), slack, settings.routing == "prefix")
        self._suspects: dict[int, asyncio.Task[None]] = {}  # replicas that are down, and the tasks that await them
        self._app = guarded(self._handle, read_keys(settings), settings)

    async def __call__(self, request: HttpRequest) -> Response:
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

    def _inspect(self, scope: Scope, data: bytes) -> tuple[int | None, list[bytes]]:
        try:
            body = parse_body(data, self._settings) if data else {}
        except RequestError:  # a replica will say what is wrong with it
            body = {}
        return holder_of(scope["path"], body), prefix_hashes(scope["owner"] or "", body)

    async def _forward(self, scope: Scope, data: bytes, send: Send) -> None:
        holder, hashes = await asyncio.to_thread(self._inspect, scope, data)
        while healthy := [index for index in range(len(self._replicas)) if index not in self._suspects]:
            index = holder if holder is not None and holder in healthy else self._router.pick(hashes, healthy)
            async with self._call(index, scope, data) as messages:
                if messages is not None:
                    return await self._pass_on(index, messages, scope["path"], send)
        raise HttpError(503, "no replica is available", headers={"Retry-After": "5"})

    @contextlib.asynccontextmanager
    async def _call(self, index: int, scope: Scope, data: bytes) -> AsyncIterator[AsyncIterator[Message] | None]:
        """Gives None if the replica does not take the request."""
        inner = {name: scope.get(name) for name in _PASSED_ON} | {"headers": [(b"host", b"replica")], "root_path": ""}
        messages = self._replicas[index].options(stream=True).relay.remote(inner, data)
        self._router.load[index] += 1
        try:
            accepted = asyncio.ensure_future(anext(messages))
            await asyncio.wait([accepted], timeout=_PATIENCE_SECONDS)
            taken = accepted.done() and not accepted.cancelled() and accepted.exception() is None
            if not taken:
                accepted.cancel()
                self._suspect(index)
            yield messages if taken else None
        finally:
            self._router.load[index] -= 1
            messages.cancel()

    async def _pass_on(self, index: int, messages: AsyncIterator[Message], path: str, send: Send) -> None:
        protocol = protocol_for(path)
        framing = protocol.framing
        has_started = False
        num_chunks = 0
        try:
            async for message in messages:
                has_started = True
                body = message.get("body", b"")
                if body != framing.keep_alive:
                    num_chunks += body.count(framing.separator)
                await send(message)
        except Exception as error:
            log.warning("Replica %d failed in mid-request: %s", index, type(error).__name__)
            self._suspect(index)
            failure = HttpError(502, "the replica that was answering has failed")
            if not has_started:
                raise failure from None
            last = framing.frame(protocol.error_chunk(failure), num_chunks) + framing.end
            await send({"type": "http.response.body", "body": last})

    def _suspect(self, index: int) -> None:
        async def await_recovery() -> None:
            while index in self._suspects:
                with contextlib.suppress(Exception):
                    await self._replicas[index].ping.remote()
                    del self._suspects[index]
                await asyncio.sleep(_PING_SECONDS)

        if index not in self._suspects:
            self._suspects[index] = asyncio.create_task(await_recovery())

    async def _metrics(self, scope: Scope) -> bytes:
        """Every replica's, each with a `replica` label."""
        families: dict[str, Metric] = {}
        for index in [index for index in range(len(self._replicas)) if index not in self._suspects]:
            async with self._call(index, scope, b"") as messages:
                text = b"".join([message.get("body", b"") async for message in messages]) if messages else b""
            for family in text_string_to_metric_families(text.decode()):
                samples = [
                    sample._replace(labels={**sample.labels, "replica": str(index)}) for sample in family.samples
                ]
                families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                ).samples += samples
        return generate_latest(SimpleNamespace(collect=families.values))
