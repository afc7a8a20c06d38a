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
from tokenloom.api.keys import Caller
from tokenloom.api.metrics import Metrics
from tokenloom.api.model_names import resolve, wrong_task
from tokenloom.api.request_metrics import RequestMetrics
from tokenloom.api.responses.store import Responses, ResponseStore
from tokenloom.api.settings import ServerSettings
from tokenloom.cancellation import Abandoned
from tokenloom.errors import RequestError, TokenloomError, forget_frames
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.options import Body
from tokenloom.options.durations import parse_duration
from tokenloom.serving.model import Model
from tokenloom.serving.registry import ModelRegistry
from tokenloom.serving.residence import KeepAlive, Loaded
from tokenloom.serving.retrieval import Retriever

T = TypeVar("T")

_SMALL_BODY = 1 << 16  # parsed in less time than handing it to a thread would take
# The threads for bodies of up to each size. Small ones have enough that slow requests keep no quick one waiting.
# A large one may need many times its size in memory, so it has fewer, and waits only for others that are as large.
_THREADS_BY_SIZE = {1 << 20: 64, 1 << 22: 32, 1 << 24: 8, math.inf: 4}
_THREADS_FOR_WRITING = 8
_DOWNLOADS_AT_ONCE = 2


class Service:
    """The state behind the routes."""

    def __init__(self, settings: ServerSettings, registry: ModelRegistry) -> None:
        self.settings = settings
        self.registry = registry
        self.started = int(time.time())
        self.metrics = Metrics(settings.metrics_prefix, registry.stats)
        self.store = ResponseStore(settings.max_stored_bytes, settings.max_stored_seconds)
        self.writers = ThreadPoolExecutor(_THREADS_FOR_WRITING, "tokenloom-writer")
        self.downloader = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "tokenloom-download")
        self._workers = {
            size: ThreadPoolExecutor(count, "tokenloom-worker") for size, count in _THREADS_BY_SIZE.items()
        }

    def workers_for(self, body_size: int) -> ThreadPoolExecutor:
        return next(workers for size, workers in self._workers.items() if body_size <= size)


class Call:
    """One HTTP request, whose body has arrived. It lasts as long as its answer, so it does not keep that body."""

    def __init__(self, service: Service, http: HttpRequest, data: bytes, metrics: RequestMetrics) -> None:
        self.metrics = metrics
        self.service = service
        self.http = http
        self.caller: Caller = http.scope["caller"]
        self.owner = self.caller.owner
        self.store: Responses = http.scope.get("store") or service.store  # a replica borrows the gateway's
        self.headers = {"X-Request-Id": metrics.request_id}  # for a successful answer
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

    async def resolve(self, name: object, task: Task | None = None) -> str:
        """The listed name of the model that is to answer."""
        self.metrics.model = await resolve(self.service.registry.directory, self.service.settings, name, task)
        return self.metrics.model

    @asynccontextmanager
    async def any_model(self, body: Body, task: Task | None = None) -> AsyncIterator[Loaded]:
        """The one that the body names, which stays loaded inside the block, and then for the body's `keep_alive`."""
        registry = self.service.registry
        wish = KeepAlive(self.owner, read_keep_alive(body), overrules=self.caller.is_admin)
        name = await self.resolve(body.take("model"), task)
        entry = registry.directory[name]
        started = time.monotonic()
        async with registry.use(name, wish) as model:
            self.metrics.load_seconds = time.monotonic() - started
            if wish.seconds is not None and entry.listing.is_named and entry.keep_alive > wish.seconds:
                body.drop("keep_alive")  # the operator wants it kept for longer
            yield model

    @asynccontextmanager
    async def model(self, body: Body) -> AsyncIterator[Model]:
        """The same, for a model that generates."""
        async with self.any_model(body, "generate") as model:
            if isinstance(model, Retriever):
                raise wrong_task(model.name, model.task, "generate")
            yield model

    @asynccontextmanager
    async def retriever(self, body: Body, task: Task) -> AsyncIterator[Retriever]:
        """The same, for a model that embeds or reranks."""
        async with self.any_model(body, task) as model:
            if isinstance(model, Model) or model.task != task:
                raise wrong_task(model.name, "generate" if isinstance(model, Model) else model.task, task)
            yield model

    def require_admin(self, action: str) -> None:
        if not self.caller.is_admin:
            message = f"{action} needs a key that the server has as --admin-key, or a server with --allow-admin"
            raise HttpError(403, message, code="admin_required")
        if self.service.settings.is_cluster:
            message = f"{action} is not possible with replicas; change the config file, and send SIGHUP"
            raise HttpError(400, message, code="unsupported_with_replicas")

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """For all that may take long. Once the call has ended, `cancellation.check` stops the function."""
        return await _run_in(self._workers, function, arguments)

    async def in_writer_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same for writing an answer, which must not wait behind other requests' preparation."""
        return await _run_in(self.service.writers, function, arguments)

    async def in_download_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same for a download, which may take hours."""
        return await _run_in(self.service.downloader, function, arguments)

    def check_unread(self, body: Body) -> list[str]:
        """The fields that nobody has read. Under --strict they are an error."""
        unknown = body.ignored()
        if unknown and self.service.settings.strict:
            listed = ", ".join(unknown[:250])[:500]
            raise RequestError(f"unknown fields: {listed}", unknown[0][:200], "unknown_parameter")
        return unknown

    def report_unread(self, body: Body) -> None:
        """For a route on which nothing else can be ignored."""
        self.report_ignored(self.check_unread(body))

    def report_ignored(self, names: Iterable[str]) -> None:
        self.headers |= ignored_header(names)
        self.metrics.ignored = self.headers.get("X-Ignored-Fields", "")


def read_keep_alive(body: Body) -> float | None:
    try:
        return None if (value := body.take("keep_alive")) is None else parse_duration(value)
    except ValueError as error:
        raise RequestError(f"keep_alive {error}", "keep_alive") from None


async def _run_in(pool: ThreadPoolExecutor, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, _run, function, arguments)


def _run(function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    try:
        return function(*arguments)
    except (TokenloomError, Abandoned) as error:
        forget_frames(error)  # here, since after a hang-up nobody else sees it
        raise
