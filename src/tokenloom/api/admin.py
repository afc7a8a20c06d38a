"""Loading and unloading on request, under the routes of llama-server's router."""

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.model_names import not_served
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.options import Body


async def unload(call: Call, body: Body) -> str:
    """Returns the model's listed name. Here no name stands in for another, since a slip would unload the wrong one."""
    call.require_admin("unloading a model")
    registry = call.service.registry
    typed = body.required("model", str)
    name = registry.directory.find(typed)
    if name is None:
        raise not_served(registry.directory, typed)
    call.metrics.model = name
    call.report_unread(body)
    await registry.unload(name)
    return name


async def _load(call: Call) -> Json:
    call.require_admin("loading a model")
    body = await call.read_body()
    directory = call.service.registry.directory
    typed = body.required("model", str)
    if await directory.admit(typed) is None:
        raise not_served(directory, typed)
    async with call.any_model(body) as model:
        call.report_unread(body)
        return {"success": True, "model": model.name}


async def _unload(call: Call) -> Json:
    return {"success": True, "model": await unload(call, await call.read_body())}


PROTOCOL = WireProtocol(
    name="Administration",
    endpoints=(
        Endpoint(
            paths=("/models/load", "/v1/models/load"),
            summary="Loads a model that is on disk",
            request_schema=schemas.request_body({"keep_alive": schemas.DURATION}, "model"),
            handler=_load,
            is_logged=True,
        ),
        Endpoint(
            paths=("/models/unload", "/v1/models/unload"),
            summary="Unloads a model, once its open requests have ended",
            request_schema=schemas.request_body({}, "model"),
            handler=_unload,
            is_logged=True,
        ),
    ),
)
