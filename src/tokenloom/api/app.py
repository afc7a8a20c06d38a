"""The ASGI application, made from the protocols' records."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom import cancellation
from tokenloom.api import openapi
from tokenloom.api.access import Access
from tokenloom.api.bodies import (
    Json,
    dump,
    json_response,
    receive_body,
    send_bytes,
    send_json,
    send_stream_head,
    until_hang_up,
)
from tokenloom.api.errors import classify
from tokenloom.api.generation import generate
from tokenloom.api.keys import Keys
from tokenloom.api.protocols import PROTOCOLS, protocol_for
from tokenloom.api.request_metrics import RequestMetrics, log_refusal
from tokenloom.api.service import Call, Service
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.serving.registry import ModelRegistry

_PLAYGROUND = Path(__file__).parent / "playground"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
_OLLAMA_GREETING = "Ollama is running"
_STARTING_POLL_SECONDS = 0.05


def create_app(registry: ModelRegistry, settings: ServerSettings, keys: Keys) -> Access:
    return Access(create_routes(registry, settings), keys, settings)


def create_routes(registry: ModelRegistry, settings: ServerSettings) -> ASGIApp:
    """They expect what `Access` puts into the scope."""
    service = Service(settings, registry)
    routes: list[BaseRoute] = [
        Route(path, _EndpointApp(service, protocol, endpoint), methods=[endpoint.method])
        for protocol in PROTOCOLS
        for endpoint in protocol.endpoints
        for path in endpoint.paths
    ]

    async def specification(request: HttpRequest) -> Response:
        return json_response(openapi.document(PROTOCOLS, request.scope["needs_key"]))

    async def playground(request: HttpRequest) -> Response:
        if settings.ollama and "text/html" not in request.headers.get("accept", ""):
            return PlainTextResponse(_OLLAMA_GREETING, headers={"Vary": "Accept"})
        headers = {"Content-Security-Policy": _PAGE_POLICY, "Vary": "Accept", "Cache-Control": "no-cache"}
        return FileResponse(_PLAYGROUND / "index.html", headers=headers)

    routes.append(Route("/openapi.json", specification))
    routes.append(Route("/", playground))
    routes.append(Mount("/playground", _FreshFiles(directory=_PLAYGROUND)))
    return Starlette(routes=routes, exception_handlers={HTTPException: _routing_error})


class _FreshFiles(StaticFiles):
    """After an upgrade, a browser must not mix the old scripts with the new."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


class _EndpointApp:
    """Serves one endpoint. It is a plain ASGI application, so that it sees a hang-up while it works or waits."""

    def __init__(self, service: Service, protocol: WireProtocol, endpoint: Endpoint) -> None:
        self._service = service
        self._protocol = protocol
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        metrics = RequestMetrics(self._service.metrics, scope["path"], scope["caller"].label)
        try:
            call = Call(self._service, http, await receive_body(http, self._service.settings), metrics)
            with cancellation.cancellable():
                await until_hang_up(receive, self._answer(call, send))
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = classify(error)
            metrics.fail(failure)
            failure.headers["X-Request-Id"] = metrics.request_id
            await self._protocol.error_response(failure)(scope, receive, send)
        finally:
            metrics.end(logs_success=self._endpoint.adapter is not None or self._endpoint.is_logged)

    async def _answer(self, call: Call, send: Send) -> None:
        endpoint = self._endpoint
        while self._service.registry.is_starting and not endpoint.is_public:  # noqa: ASYNC110, another thread ends it
            await asyncio.sleep(_STARTING_POLL_SECONDS)
        if endpoint.adapter is not None:
            await generate(call, self._protocol, endpoint, send)
            return
        assert endpoint.handler is not None, "an endpoint has an adapter or a handler"
        answer = await endpoint.handler(call)
        if isinstance(answer, AsyncIterator):
            await self._send_stream(call, answer, send)
            return
        call.metrics.status = 200
        if isinstance(answer, Response):
            await answer(call.http.scope, call.http.receive, send)
        elif endpoint.method == "POST":  # its answer may be as large as its body
            await send_json(send, await call.in_writer_thread(dump, answer), call.headers)
        else:
            await send_json(send, dump(answer), call.headers)

    async def _send_stream(self, call: Call, chunks: AsyncIterator[Json], send: Send) -> None:
        """An error that comes before the first chunk is raised, and so gets its own status."""
        framing = self._protocol.framing
        first = await anext(chunks)
        await send_stream_head(send, call.headers, framing.content_type)
        await send_bytes(send, framing.frame(first, 0), last=False)
        numbers = itertools.count(1)
        last = b""
        try:
            async for chunk in chunks:
                await send_bytes(send, framing.frame(chunk, next(numbers)), last=False)
            call.metrics.status = 200
        except Exception as error:
            failure = classify(error)
            call.metrics.fail(failure)
            last = framing.frame(self._protocol.error_chunk(failure), next(numbers))
        await send_bytes(send, last + framing.end, last=True)


async def _routing_error(request: HttpRequest, error: Exception) -> Response:
    path = request.scope["path"]
    failure = classify(error)
    failure.message = f"{failure.message}: {request.method} {path[:200]}"
    if path != "/favicon.ico":
        log_refusal(path, failure, request.scope["caller"].label)
    return protocol_for(path).error_response(failure)
