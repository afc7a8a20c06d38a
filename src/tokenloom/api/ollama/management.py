"""Loading, unloading and downloading, as Ollama's clients ask for them."""

import asyncio
import hashlib
from collections.abc import AsyncIterator

from tokenloom.api.admin import unload
from tokenloom.api.bodies import Json
from tokenloom.api.errors import HttpError
from tokenloom.api.ollama.adapters import now
from tokenloom.api.ollama.reading import check_context
from tokenloom.api.service import Call, read_keep_alive
from tokenloom.cancellation import Abandoned
from tokenloom.errors import NotFoundError, SetupError
from tokenloom.models.hub.errors import HubUnreachableError
from tokenloom.options import Body
from tokenloom.options.reading import SPELLINGS
from tokenloom.serving.pulling import pull

_PROGRESS_SECONDS = 0.25
_ABOUT_AN_ANSWER = ("stream", "format", "think", "tools", "system", "raw", "context", "truncate", "shift")


async def chat_without_messages(call: Call, body: Body) -> Json | None:
    if body.take("messages") is not None:
        return None
    return await _load_or_unload(call, body) | {"message": {"role": "assistant", "content": ""}}


async def generate_without_prompt(call: Call, body: Body) -> Json | None:
    if any(body.take(name) is not None for name in ("prompt", "suffix", "images")):
        return None
    return await _load_or_unload(call, body) | {"response": ""}


async def _load_or_unload(call: Call, body: Body) -> Json:
    """Loading needs no admin, since any request for an answer would do the same."""
    body.accept(_ABOUT_AN_ANSWER)
    if read_keep_alive(body) == 0:
        body.accept(["options"])
        name, reason = await unload(call, body), "unload"
    else:
        async with call.any_model(body) as model:
            options = body.inner("options")
            options.accept(name for spellings in SPELLINGS.values() for name in spellings.names)
            check_context(options, model.context)
            call.report_unread(body)
            name, reason = model.name, "load"
    return {"model": name, "created_at": now(), "done": True, "done_reason": reason}


async def pull_model(call: Call) -> Json | AsyncIterator[Json]:
    body = await call.read_body()
    name = body.optional("name", str) or body.required("model", str)
    body.accept(["model", "insecure"])
    streams = body.optional("stream", bool) is not False
    call.report_unread(body)
    call.metrics.model = name
    directory = call.service.registry.directory
    await directory.refresh()
    listed = directory.find(name)
    stored = directory[listed].listing.stored if listed else None
    # Clients pull a model to be sure of it. For one that is here, that is no download, and needs no admin.
    is_here = stored is not None and not (stored.source == "hub" and call.caller.is_admin)
    if not is_here:
        call.require_admin("downloading a model")
    statuses = _statuses(call, None if is_here else listed or name)
    if streams:
        return statuses
    return [status async for status in statuses][-1]


async def _statuses(call: Call, name: str | None) -> AsyncIterator[Json]:
    if name is not None:
        async for status in _download(call, name):
            yield status
    yield {"status": "success"}


async def _download(call: Call, name: str) -> AsyncIterator[Json]:
    """It stops when the client hangs up."""
    directory = call.service.registry.directory
    listing = directory[name].listing if name in directory.names else None
    settings = listing.settings if listing and listing.is_named else directory.catalog.settings_to_pull(name)
    latest: Json = {"status": "pulling manifest"}
    is_abandoned = False

    def note(file: str, completed: int, total: int) -> None:
        nonlocal latest
        if is_abandoned:
            raise Abandoned
        digest = hashlib.sha256(f"{name}/{file}".encode()).hexdigest()  # clients draw one bar for each
        latest = {"status": f"pulling {file}", "digest": f"sha256:{digest}", "total": total, "completed": completed}

    work = asyncio.ensure_future(call.in_download_thread(pull, settings, note))
    try:
        while not work.done():
            await asyncio.wait([work], timeout=_PROGRESS_SECONDS)
            if not (work.done() and work.exception()):
                yield latest
        stored = work.result()
    except HubUnreachableError as error:
        if listing is None or listing.stored is None:
            raise HttpError(502, str(error), "model") from None
        yield {"status": "the hub cannot be reached, so the copy that is here stays"}
        return
    except SetupError as error:
        raise HttpError(404 if isinstance(error, NotFoundError) else 400, str(error), "model") from None
    finally:
        is_abandoned = True
        work.cancel()
    await directory.admit(stored.name if stored and not (listing and listing.is_named) else name)
