"""Which model a request gets for the name that it gives."""

from tokenloom.api.errors import HttpError
from tokenloom.api.settings import ServerSettings
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.serving.directory import ModelDirectory
from tokenloom.suggestions import did_you_mean

_ROUTES = {"generate": "chats and completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_FLAGS = {"generate": "a chat model", "embed": "--embedding-model", "rerank": "--rerank-model"}
_MOST_NAMES_SHOWN = 20


async def resolve(directory: ModelDirectory, settings: ServerSettings, given: object, task: Task | None) -> str:
    """The listed name. With no `task`, a model of any kind will do.

    If the operator has named just one model for the task, any name finds it, unless --strict is given. That stays so
    when an admin adds another. A model whose task is not known is taken to generate, unless it is asked for by name.
    """
    typed = "" if given is None else str(given)[:400]
    if directory.catalog.is_open and typed and directory.find(typed) is None:
        await directory.refresh()
    name = directory.find(typed)
    if name is not None and (task is None or directory[name].task in (task, None)):
        return name
    if task is None:
        first = next(iter(directory.listed), None)
        task = (first.task if first and first.listing.is_named else None) or "generate"
    if stand_in := _stand_in(directory, settings, typed, task):
        return stand_in
    if name is not None:
        raise wrong_task(name, directory[name].task or "generate", task)
    raise not_served(directory, typed, task)


def wrong_task(name: str, own: Task, wanted: Task) -> HttpError:
    message = f"{name} is served for {_ROUTES[own]}, and not for {_ROUTES[wanted]}"
    return HttpError(400, message, "model", "model_not_found")


def not_served(directory: ModelDirectory, typed: str, task: Task | None = None) -> HttpError:
    names = [name for name in directory.names if task is None or directory[name].task in (task, None)]
    listed = ", ".join(names[:_MOST_NAMES_SHOWN]) + (" and more" if len(names) > _MOST_NAMES_SHOWN else "")
    status = 404
    if task and not names and not directory.catalog.is_open:
        status, message = 400, f"no model for {_ROUTES[task]} is served here; `tokenloom serve` takes {_FLAGS[task]}"
    elif not names:
        message = f"there is no model for {_ROUTES[task or 'generate']} on the server's disk; `tokenloom pull` gets one"
    elif not typed:
        status, message = 400, f"model is required; these are served: {listed}"
    else:
        advice = did_you_mean(typed, names)
        message = (
            f"the model {typed[:200]!r} is not served here{advice + ' These' if advice else '; these'} are: {listed}"
        )
    return HttpError(status, message, "model", "model_not_found")


def _stand_in(directory: ModelDirectory, settings: ServerSettings, typed: str, task: Task) -> str | None:
    suitable = [name for name in directory.names if (directory[name].task or "generate") == task]
    named = [name for name in suitable if directory[name].listing.is_named]
    if not typed:
        loaded = [name for name in suitable if directory[name].model is not None]
        latest = sorted(loaded, key=lambda name: -directory[name].last_used) if task == "generate" else []
        return next(iter(named or latest or (suitable if len(suitable) == 1 else [])), None)
    if len(named) != 1 or settings.strict or directory.catalog.is_open:
        return None
    may_be_another = any(directory[name].task is None for name in directory.names if name not in suitable)
    is_flagged = {"embed": settings.embedding_model, "rerank": settings.rerank_model}.get(task)
    return named[0] if is_flagged or not may_be_another else None  # another's vectors would spoil an index
