"""The routes about the server itself: its models, its health and its metrics."""

from datetime import UTC, datetime
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from tokenloom.api.bodies import Json, json_response
from tokenloom.api.service import Call, Service
from tokenloom.api.wire import Endpoint, WireProtocol

_VERSION = version("tokenloom")


def _card(service: Service, name: str) -> Json:
    entry = service.registry.directory[name]
    card = {"id": name, "object": "model", "created": service.started, "owned_by": "tokenloom"}
    created_at = datetime.fromtimestamp(service.started, UTC).isoformat()
    card |= {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}  # Anthropic's
    card["state"] = service.registry.state(name)
    card["task"] = entry.task or "generate"
    if entry.model is not None:
        card["max_model_len"] = card["max_input_tokens"] = entry.model.context
    return card


async def _models(call: Call) -> Json:
    service = call.service
    await service.registry.directory.refresh()
    names = service.registry.directory.names
    page = {"has_more": False, "first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
    return {"object": "list", "data": [_card(service, name) for name in names], **page}


async def _current_model(call: Call) -> Json:
    """TabbyAPI has one model loaded at a time. We give the one that a request with no name would get."""
    card = _card(call.service, await call.resolve(None))
    return card | {"parameters": {"max_seq_len": card.get("max_model_len")}}


async def _one_model(call: Call) -> Json:
    return _card(call.service, await call.resolve(call.http.path_params["name"]))


async def _health(call: Call) -> Response:
    health = call.service.registry.health()
    return json_response({"status": health}, 200 if health == "ok" else 503)


async def _version(call: Call) -> Json:
    return {"version": _VERSION}


async def _metrics(call: Call) -> Response:
    return Response(call.service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


PROTOCOL = WireProtocol(
    name="The server",
    endpoints=(
        Endpoint(
            method="GET",
            paths=("/v1/models", "/models", "/v1/model/list"),
            summary="The models and their states",
            handler=_models,
        ),
        Endpoint(
            method="GET", paths=("/v1/model",), summary="The first model, as TabbyAPI gives it", handler=_current_model
        ),
        Endpoint(
            method="GET",
            paths=("/v1/models/{name:path}", "/models/{name:path}"),
            summary="One model",
            handler=_one_model,
        ),
        Endpoint(
            method="GET",
            paths=("/health", "/v1/health"),
            summary="Whether the server can serve",
            handler=_health,
            is_public=True,
        ),
        Endpoint(method="GET", paths=("/version",), summary="Tokenloom's version", handler=_version),
        Endpoint(
            method="GET",
            paths=("/metrics",),
            summary="Metrics for Prometheus",
            handler=_metrics,
            content_type="text/plain",
        ),
    ),
)
