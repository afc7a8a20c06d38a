"""The ASGI application, made from the protocols' records."""

from collections.abc import Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom import cancellation
from tokenloom.api import openapi
from tokenloom.api.access import Access
from tokenloom.api.bodies import dump, json_response, receive_body, send_json, until_hang_up
from tokenloom.api.errors import classify
from tokenloom.api.generation import generate
from tokenloom.api.metrics import RequestMetrics
from tokenloom.api.protocols import PROTOCOLS, protocol_for
from tokenloom.api.service import Call, Service
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.serving.registry import ModelRegistry

_PLAYGROUND = Path(__file__).parent / "playground"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
_EXPOSED_HEADERS = ["X-Ignored-Fields", "X-Request-Id", "X-System-Fingerprint", "Retry-After"]


def create_app(registry: ModelRegistry, settings: ServerSettings, keys: Sequence[str]) -> ASGIApp:
    return guarded(create_routes(registry, settings, bool(keys)), keys, settings)


def guarded(app: ASGIApp, keys: Sequence[str], settings: ServerSettings) -> ASGIApp:
    """The application behind the checks of keys and origins."""
    app = Access(app, keys, settings)
    if not settings.cors_origins:
        return app
    return CORSMiddleware(app, settings.cors_origins, ["*"], ["*"], expose_headers=_EXPOSED_HEADERS)


def create_routes(registry: ModelRegistry, settings: ServerSettings, needs_key: bool, id_tag: str = "") -> ASGIApp:
    """They expect `scope["owner"]`, which `guarded` supplies."""
    service = Service(settings, registry, id_tag)
    routes: list[BaseRoute] = [
        Route(path, _EndpointApp(service, protocol, endpoint), methods=[endpoint.method])
        for protocol in PROTOCOLS
        for endpoint in protocol.endpoints
        for path in endpoint.paths
    ]

    async def specification(request: HttpRequest) -> Response:
        return json_response(openapi.document(PROTOCOLS, needs_key))

    async def playground(request: HttpRequest) -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    routes.append(Route("/openapi.json", specification))
    routes.append(Route("/", playground))
    routes.append(Mount("/playground", StaticFiles(directory=_PLAYGROUND)))
    return Starlette(routes=routes, exception_handlers={HTTPException: _routing_error})


class _EndpointApp:
    """Serves one endpoint. It is a plain ASGI application, so that it sees a hang-up while it works or waits."""

    def __init__(self, service: Service, protocol: WireProtocol, endpoint: Endpoint) -> None:
        self._service = service
        self._protocol = protocol
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        is_measured = self._endpoint.adapter is not None or self._endpoint.is_measured
        metrics = RequestMetrics(self._service.metrics, scope["path"]) if is_measured else None
        try:
            call = Call(self._service, http, await receive_body(http, self._service.settings), metrics)
            with cancellation.cancellable():
                await until_hang_up(receive, self._answer(call, send))
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = classify(error)
            if metrics is not None:
                metrics.status = failure.status
                failure.headers["X-Request-Id"] = metrics.request_id
            await self._protocol.error_response(failure)(scope, receive, send)
        finally:
            if metrics is not None:
                metrics.end()

    async def _answer(self, call: Call, send: Send) -> None:
        endpoint = self._endpoint
        if endpoint.adapter is not None and call.metrics is not None:
            await generate(call, self._protocol, endpoint.adapter, send, call.metrics)
            return
        assert endpoint.handler is not None, "an endpoint has an adapter or a handler"
        answer = await endpoint.handler(call)
        if isinstance(answer, Response):
            await answer(call.http.scope, call.http.receive, send)
        elif endpoint.method == "POST":  # its answer may be as large as its body
            await send_json(send, await call.in_writer_thread(dump, answer), call.headers)
        else:
            await send_json(send, dump(answer), call.headers)


async def _routing_error(request: HttpRequest, error: Exception) -> Response:
    path = request.scope["path"]
    failure = classify(error)
    failure.message = f"{failure.message}: {request.method} {path[:200]}"
    return protocol_for(path).error_response(failure)
