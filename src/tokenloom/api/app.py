"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from tokenloom.api import tokens
from tokenloom.api.access import HEALTH_PATHS, Access
from tokenloom.api.anthropic import MessagesAdapter
from tokenloom.api.bodies import json_response, large_json_response
from tokenloom.api.chat import ChatAdapter
from tokenloom.api.completions import CompletionAdapter
from tokenloom.api.errors import classify, error_body
from tokenloom.api.generation import AdapterFactory, GenerationRoute
from tokenloom.api.llamacpp import LlamaCppAdapter
from tokenloom.api.responses.adapter import ResponsesAdapter
from tokenloom.api.responses.store import ResponseStore
from tokenloom.api.retrieval import Retrieval
from tokenloom.api.service import Service
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Json
from tokenloom.engine.registry import ModelRegistry
from tokenloom.errors import TokenloomError
from tokenloom.options import Body

_PLAYGROUND = Path(__file__).parent / "playground"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"


def create_app(registry: ModelRegistry, settings: ServerSettings, keys: Sequence[str]) -> ASGIApp:
    return guarded(create_routes(registry, settings, bool(keys)), keys, settings)


def guarded(app: ASGIApp, keys: Sequence[str], settings: ServerSettings) -> ASGIApp:
    app = Access(app, keys, settings)
    shown = ["X-Ignored-Fields", "X-Request-Id", "Retry-After"]
    return (
        CORSMiddleware(app, settings.cors_origins, ["*"], ["*"], expose_headers=shown) if settings.cors_origins else app
    )


def create_routes(registry: ModelRegistry, settings: ServerSettings, needs_key: bool, id_tag: str = "") -> ASGIApp:
    """They expect `scope["owner"]`, which `guarded` supplies."""
    service, retrieval = Service(settings, registry), Retrieval(settings)
    routes = [*_generating(service, id_tag), *_lookups(service, retrieval), *_about(service, retrieval)]

    async def openapi(request: HttpRequest) -> Response:
        from tokenloom.api.openapi import document

        return json_response(document(((route.path, route.methods or ()) for route in routes), needs_key))

    async def page(request: HttpRequest) -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    extras = [
        Route("/openapi.json", openapi),
        Route("/", page),
        Mount("/playground", StaticFiles(directory=_PLAYGROUND)),
    ]
    handlers = dict.fromkeys((HTTPException, TokenloomError, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=[*routes, *extras], exception_handlers=handlers)


def _generating(service: Service, id_tag: str) -> list[Route]:
    store = ResponseStore(service.settings.max_stored_bytes, service.settings.max_stored_seconds, id_tag)
    protocols: dict[str, AdapterFactory] = {
        "/v1/chat/completions": ChatAdapter,
        "/v1/completions": CompletionAdapter,
        "/v1/responses": partial(ResponsesAdapter, store),
        "/v1/messages": MessagesAdapter,
        "/completion": partial(LlamaCppAdapter, False),
        "/infill": partial(LlamaCppAdapter, True),
    }

    async def stored(request: HttpRequest) -> Response:
        name, deletes = request.path_params["id"], request.method == "DELETE"
        found = store.get(request.scope["owner"], name, delete=deletes)
        return json_response({"id": name, "object": "response", "deleted": True} if deletes else found.response)

    routes = [Route(path, GenerationRoute(service, read), methods=["POST"]) for path, read in protocols.items()]
    return [*routes, Route("/v1/responses/{id}", stored, methods=["GET", "DELETE"])]


def _lookups(service: Service, retrieval: Retrieval) -> list[Route]:
    async def with_model(lookup: tokens.Lookup, body: Body) -> Json:
        async with service.model(body.take("model")) as model:
            return await asyncio.to_thread(lookup, body, model)

    def route(path: str, method: str, answer: Callable[[Body], Awaitable[Json]]) -> Route:
        async def endpoint(request: HttpRequest) -> Response:
            body = (
                await service.read_body(request)
                if method == "POST"
                else Body({"model": request.query_params.get("model")})
            )
            result = await answer(body)
            return await large_json_response(lambda: result, service.ignored_headers(body))

        return Route(path, endpoint, methods=[method])

    return [
        *(route(path, "POST", partial(with_model, lookup)) for path, lookup in tokens.POSTS.items()),
        *(route(path, "GET", partial(with_model, lookup)) for path, lookup in tokens.GETS.items()),
        route("/v1/embeddings", "POST", retrieval.embeddings),
        *(route(path, "POST", retrieval.rerank) for path in ("/v1/rerank", "/rerank")),
    ]


def _about(service: Service, retrieval: Retrieval) -> list[Route]:
    registry, started = service.registry, int(time.time())

    def card(name: str) -> Json:
        model = None if name in retrieval.names else registry.peek(name)
        facts = {"id": name, "object": "model", "created": started, "owned_by": "tokenloom"}
        return facts | ({"max_model_len": model.input_processor.context} if model else {})

    async def models(request: HttpRequest) -> Response:
        return json_response({"object": "list", "data": [card(name) for name in registry.names + retrieval.names]})

    async def one_model(request: HttpRequest) -> Response:
        name = request.path_params["name"]
        return json_response(card(name if name in retrieval.names else service.resolve(name)))

    async def health(request: HttpRequest) -> Response:
        return json_response({"status": "failed"}, 503) if registry.has_failed else json_response({"status": "ok"})

    async def metrics(request: HttpRequest) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        *(Route(path, health) for path in HEALTH_PATHS),
        Route("/metrics", metrics),
    ]


async def _error_response(request: HttpRequest, error: Exception) -> Response:
    failure = classify(error)
    if isinstance(error, HTTPException):
        failure.message = f"{failure.message}: {request.method} {request.scope['path'][:200]}"
    return json_response(error_body(failure, request.scope["path"]), failure.status, failure.headers)
