"""What every route shares, and one call of a route."""

import asyncio
import contextvars
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import Request as HttpRequest

from tokenloom.api.bodies import ignored_header, parse_body
from tokenloom.api.errors import HttpError
from tokenloom.api.metrics import Metrics, RequestMetrics
from tokenloom.api.responses.store import ResponseStore
from tokenloom.api.settings import ServerSettings
from tokenloom.cancellation import Abandoned
from tokenloom.errors import RequestError, TokenloomError, forget_frames
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.options import Body
from tokenloom.serving.model import Model
from tokenloom.serving.registry import ModelRegistry
from tokenloom.serving.retrieval import Retriever

T = TypeVar("T")

_SMALL_BODY = 1 << 16  # parsed in less time than handing it to a thread would take
# The threads for bodies of up to each size. Small ones have enough that slow requests keep no quick one waiting.
# A large one may need many times its size in memory, so it has fewer, and waits only for others that are as large.
_THREADS_BY_SIZE = {1 << 20: 64, 1 << 22: 32, 1 << 24: 8, math.inf: 4}
_THREADS_FOR_WRITING = 8
_ROUTES = {"generate": "chats and completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_FLAGS = {"generate": "a chat model", "embed": "--embedding-model", "rerank": "--rerank-model"}


class Service:
    """The state behind the routes. `id_tag` goes into the ids of stored responses."""

    def __init__(self, settings: ServerSettings, registry: ModelRegistry, id_tag: str = "") -> None:
        self.settings = settings
        self.registry = registry
        self.started = int(time.time())
        self.metrics = Metrics(settings.metrics_prefix, lambda: {m.name: m.engine.stats for m in registry.loaded})
        self.store = ResponseStore(settings.max_stored_bytes, settings.max_stored_seconds, id_tag)
        self.writers = ThreadPoolExecutor(_THREADS_FOR_WRITING, "tokenloom-writer")
        self._workers = {
            size: ThreadPoolExecutor(count, "tokenloom-worker") for size, count in _THREADS_BY_SIZE.items()
        }

    def workers_for(self, body_size: int) -> ThreadPoolExecutor:
        return next(workers for size, workers in self._workers.items() if body_size <= size)

    def resolve(self, name: Any, task: Task = "generate") -> str:
        """With one model for the task, and not under --strict, any name will do.

        A model whose task is not known is taken to generate, unless it is named.
        """
        registry = self.registry
        is_listed = name in registry.names
        if is_listed and registry.task_of(name) in (task, None):
            return str(name)
        names = [each for each in registry.names if (registry.task_of(each) or "generate") == task]
        unknown = [each for each in registry.names if registry.task_of(each) is None and each not in names]
        is_flagged = {"embed": self.settings.embedding_model, "rerank": self.settings.rerank_model}.get(task)
        is_only_one = len(names) == 1 and (is_flagged or not unknown)  # another's vectors would spoil an index
        if names and (name in (None, "") or (is_only_one and not self.settings.strict)):
            return names[0]
        if is_listed:
            raise _wrong_task(name, registry.task_of(name) or "generate", task)
        if not (names or unknown):
            message = f"this server has no model for {_ROUTES[task]}; start it with {_FLAGS[task]}"
            raise HttpError(400, message, "model", "model_not_found")
        message = f"the model {str(name or '')[:200]!r} is not served here; these are: {', '.join(names + unknown)}"
        raise HttpError(404, message, "model", "model_not_found")

    def resolve_any(self, name: Any) -> str:
        """For a route that every kind of model has."""
        names = self.registry.names
        return str(name) if name in names else self.resolve(name, self.registry.task_of(names[0]) or "generate")


class Call:
    """One HTTP request, whose body has arrived. It lasts as long as its answer, so it does not keep that body."""

    def __init__(self, service: Service, http: HttpRequest, data: bytes, metrics: RequestMetrics | None) -> None:
        self.metrics = metrics  # if its endpoint runs a model
        self.service = service
        self.http = http
        self.owner: str = http.scope["owner"]  # a digest of the caller's key
        self.headers: dict[str, str] = {}  # for a successful answer
        self._data = data
        self._workers = service.workers_for(len(data))

    async def read_body(self) -> Body:
        """It can be called once. A GET has only the query's `model`."""
        if self.http.method != "POST":
            return Body({"model": self.http.query_params.get("model")})
        data = self._data
        self._data = b""
        if len(data) < _SMALL_BODY:
            return Body(parse_body(data, self.service.settings))
        return Body(await self.in_thread(parse_body, data, self.service.settings))

    @asynccontextmanager
    async def model(self, body: Body) -> AsyncIterator[Model]:
        """The one that the body names, which stays loaded inside the block."""
        async with self.service.registry.use(self.service.resolve(body.take("model"))) as model:
            if isinstance(model, Retriever):
                raise _wrong_task(model.name, model.task, "generate")
            yield model

    @asynccontextmanager
    async def retriever(self, body: Body, task: Task) -> AsyncIterator[Retriever]:
        """The same, for a model that embeds or reranks."""
        async with self.service.registry.use(self.service.resolve(body.take("model"), task)) as model:
            if isinstance(model, Model) or model.task != task:
                raise _wrong_task(model.name, "generate" if isinstance(model, Model) else model.task, task)
            yield model

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """For all that may take long. Once the call has ended, `cancellation.check` stops the function."""
        return await _run_in(self._workers, function, arguments)

    async def in_writer_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same for writing an answer, which must not wait behind other requests' preparation."""
        return await _run_in(self.service.writers, function, arguments)

    def check_unread(self, body: Body) -> list[str]:
        """The fields that nobody has read. Under --strict they are an error."""
        unknown = body.ignored()
        if unknown and self.service.settings.strict:
            listed = ", ".join(unknown[:250])[:500]
            raise RequestError(f"unknown fields: {listed}", unknown[0][:200], "unknown_parameter")
        return unknown

    def report_ignored(self, names: Iterable[str]) -> None:
        self.headers |= ignored_header(names)


def _wrong_task(name: str, own: Task, wanted: Task) -> HttpError:
    message = f"{name} is served for {_ROUTES[own]}, and not for {_ROUTES[wanted]}"
    return HttpError(400, message, "model", "model_not_found")


async def _run_in(pool: ThreadPoolExecutor, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, _run, function, arguments)


def _run(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return function(*arguments)
    except (TokenloomError, Abandoned) as error:
        forget_frames(error)  # here, since after a hang-up nobody else sees it
        raise
