"""The routes."""

import time
from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenloom.api.access import Access
from tokenloom.api.bodies import json_response
from tokenloom.api.chat import ChatExchange
from tokenloom.api.completions import CompletionExchange
from tokenloom.api.errors import classify, openai_error
from tokenloom.api.generation import GenerationRoute
from tokenloom.api.service import Service
from tokenloom.api.settings import ServerSettings
from tokenloom.api.wire import Json
from tokenloom.engine.catalog import Catalog
from tokenloom.events import TokenloomError


def create_app(catalog: Catalog, settings: ServerSettings, keys: Sequence[str]) -> ASGIApp:
    service = Service(settings, catalog)
    started = int(time.time())

    def card(name: str) -> Json:
        facts, model = {"id": name, "object": "model", "created": started, "owned_by": "tokenloom"}, catalog.peek(name)
        return facts | ({"max_model_len": model.intake.context} if model else {})

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [card(name) for name in catalog.names]})

    async def one_model(request: Request) -> Response:
        return json_response(card(service.resolve(request.path_params["name"])))

    async def health(request: Request) -> Response:
        return json_response({"status": "failed"}, 503) if catalog.has_failed else json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        Route("/v1/chat/completions", GenerationRoute(service, ChatExchange), methods=["POST"]),
        Route("/v1/completions", GenerationRoute(service, CompletionExchange), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers = dict.fromkeys((HTTPException, TokenloomError, Exception), _error_response)
    return Access(Starlette(routes=routes, exception_handlers=handlers), keys)


async def _error_response(request: Request, error: Exception) -> Response:
    failure = classify(error)
    if isinstance(error, HTTPException):
        failure.message = f"{failure.message}: {request.method} {request.url.path[:200]}"
    return json_response(openai_error(failure), failure.status, failure.headers)
