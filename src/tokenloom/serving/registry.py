"""The models that the operator has listed: loaded on first use, and unloaded by least recent use."""

import asyncio
import contextvars
import enum
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from tokenloom.backends.runtime import current_runtime
from tokenloom.errors import SetupError, TokenloomError, forget_frames
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.serving.backend_selection import Progress
from tokenloom.serving.loading import known_task, open_loader
from tokenloom.serving.model import Model
from tokenloom.serving.retrieval import Retriever
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02  # engines change on their own threads, and are watched only while a model waits for a place
_CLOSING_SECONDS = 10.0  # a stalled engine's memory is freed only if its thread ever returns

Loaded = Model | Retriever


class ModelState(enum.StrEnum):
    """Where a listed model is. /v1/models shows it."""

    LISTED = "listed"  # it is not in memory
    LOADING = "loading"  # that includes waiting for a place
    READY = "ready"
    DRAINING = "draining"  # another model needs its place, so its new requests wait while the open ones end
    FAILED = "failed"  # its load or its engine has failed; the next request tries again


@dataclass(eq=False)
class _Entry:
    settings: EngineSettings
    task: Task | None  # None if that was not known at the start. It stays so, lest a default change while serving.
    state: ModelState = ModelState.LISTED
    model: Loaded | None = None  # while it is ready or draining
    loading: asyncio.Task[Loaded | str] | None = None  # while it is loading; it gives the model or an error's text
    has_failed: bool = False  # and has not loaded since
    users: int = 0  # requests that wait for it, or are being prepared for it
    last_used: float = 0.0

    @property
    def can_unload(self) -> bool:
        return self.model is not None and not self.users and (self.model.engine.is_idle or self.model.engine.is_stalled)

    @property
    def has_stalled_reader(self) -> bool:
        return self.model is not None and self.model.engine.stats.paused_requests > 0


class ModelRegistry:
    """Apart from `preload` and `close`, it is used on one event loop. Only listed names reach the disk or the network.

    A request waits only for its own model, and what happens to one model leaves the others as they are.
    """

    def __init__(self, listed: Sequence[EngineSettings], max_loaded: int) -> None:
        self._max_loaded = max_loaded
        self._entries = [_Entry(each, known_task(each)) for each in listed]
        self._by_name: dict[str, _Entry] = {}
        for entry in self._entries:
            for name in (entry.settings.name, *entry.settings.loras):
                if self._by_name.setdefault(name, entry) is not entry:
                    raise SetupError(f"two models or adapters are named {name}")
        self._closing: list[Loaded] = []  # unloaded, though a thread of theirs may be stuck and hold their memory
        self._one_load_at_a_time = asyncio.Lock()
        self._states_checked = asyncio.Event()  # set for an instant, to wake the requests for a draining model

    @property
    def names(self) -> list[str]:
        """The first is the default."""
        return list(self._by_name)

    @property
    def loaded(self) -> list[Loaded]:
        return [model for entry in self._entries if (model := entry.model) is not None]

    def state(self, name: str) -> ModelState:
        self._notice_failures()
        return self._by_name[name].state

    def peek(self, name: str) -> Loaded | None:
        """The model, if it is in memory."""
        return self._by_name[name].model

    def health(self) -> Literal["ok", "stalled", "failed"]:
        """A stalled engine needs a new process. A failed model counts only if there is no other to serve."""
        self._notice_failures()
        self._forget_closed()
        if any(model.is_stalled for model in (*self.loaded, *self._closing)):
            return "stalled"
        return "failed" if all(entry.has_failed for entry in self._entries) else "ok"

    def task_of(self, name: str) -> Task | None:
        """What the model is for, if that was known at the start."""
        return self._by_name[name].task

    def preload(self, progress: Progress, name: str | None = None) -> None:
        """Loads a model before the event loop starts: by default, the first."""
        entry = self._by_name[name or self.names[0]]
        loader = open_loader(entry.settings)
        entry.task = loader.task
        entry.model = loader.load(progress)
        entry.state = ModelState.READY

    def close(self) -> None:
        """Ends every open request with an error. It does not wait for the memory."""
        for model in self.loaded:
            model.close(0)

    def finish_saving(self, seconds: float) -> None:
        """Waits up to so long for the prefix cache's writes to disk."""
        deadline = time.monotonic() + seconds
        while any(model.engine.is_saving for model in self.loaded) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Loaded]:
        """The model, loaded if need be. It stays loaded inside the block, and then while its engine has requests."""
        entry = self._by_name[name]
        # While a stalled reader keeps a draining model loaded anyway, turning others away from it would gain nothing.
        while self.state(name) is ModelState.DRAINING and not entry.has_stalled_reader:
            await self._states_checked.wait()
        entry.users += 1
        try:
            model = entry.model
            if model is None:
                loading = entry.loading or self._start_loading(entry)
                outcome = await asyncio.shield(loading)
                if isinstance(outcome, str):
                    raise SetupError(outcome)
                model = outcome
            yield model.variant(name) if isinstance(model, Model) else model
        finally:
            entry.users -= 1
            entry.last_used = time.monotonic()

    def _notice_failures(self) -> None:
        for entry in self._entries:
            if entry.model is not None and entry.model.engine.failure is not None:
                entry.model = None  # a failed engine has freed its own memory
                entry.state = ModelState.FAILED
                entry.has_failed = True
                if all(other.has_failed for other in self._entries):
                    self._start_loading(entry)  # a load balancer would send no request to do it

    def _start_loading(self, entry: _Entry) -> asyncio.Task[Loaded | str]:
        entry.state = ModelState.LOADING
        entry.loading = asyncio.create_task(self._load(entry), context=contextvars.Context())
        return entry.loading

    async def _load(self, entry: _Entry) -> Loaded | str:
        """It runs apart from any request, so no hang-up leaves a model half loaded."""
        try:
            loader = await asyncio.to_thread(open_loader, entry.settings)  # first, so that a broken one evicts nothing
            async with self._one_load_at_a_time:
                if not await self._make_room(entry, loader.weight_bytes, loader.task == "generate"):
                    entry.state = ModelState.LISTED
                    return "nobody waits for the model any more"
                model: Loaded = await asyncio.to_thread(lambda: loader.load())
        except Exception as error:
            is_expected = isinstance(error, TokenloomError)
            reason = str(error) if is_expected else f"internal error: {type(error).__name__}"
            log.error("%s cannot be loaded: %s", entry.settings.name, reason, exc_info=not is_expected)
            forget_frames(error)
            entry.state = ModelState.FAILED
            entry.has_failed = True
            return reason
        finally:
            entry.loading = None
        entry.model = model
        entry.state = ModelState.READY
        entry.has_failed = False
        return model

    async def _make_room(self, newcomer: _Entry, weight_bytes: int, is_counted: bool) -> bool:
        """Unloads models until one more fits, by count and by memory. False if its requests have all hung up.

        Only models that generate are counted, so that retrieval never takes a chat model's place.
        """
        memory = current_runtime().memory
        try:
            while resident := [entry for entry in self._entries if entry.model is not None]:
                counted = [entry for entry in resident if isinstance(entry.model, Model)]
                are_too_many = is_counted and len(counted) >= self._max_loaded
                if not are_too_many and memory.fits(weight_bytes):
                    break
                if not newcomer.users:
                    return False
                victim = min(counted if are_too_many else resident, key=_unloading_order)
                if victim.can_unload:
                    await self._unload(victim)
                else:
                    for entry in resident:
                        entry.state = ModelState.DRAINING if entry is victim else ModelState.READY
                    self._wake_waiters()
                    await asyncio.sleep(_POLL_SECONDS)
            return True
        finally:
            for entry in self._entries:
                if entry.state is ModelState.DRAINING:
                    entry.state = ModelState.READY
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._states_checked.set()
        self._states_checked.clear()

    async def _unload(self, entry: _Entry) -> None:
        model = entry.model
        assert model is not None, "only a loaded model is a victim"
        log.info("Unloading %s", model.name)
        entry.model = None
        entry.state = ModelState.LISTED
        self._closing.append(model)
        await asyncio.to_thread(model.close, _CLOSING_SECONDS)
        self._forget_closed()

    def _forget_closed(self) -> None:
        self._closing = [model for model in self._closing if model.is_stalled or not model.engine.has_stopped]


def _unloading_order(entry: _Entry) -> tuple[bool, bool, bool, float]:
    """Idle ones first, and last those that may never drain. A model that has begun to drain goes on with it."""
    return not entry.can_unload, entry.has_stalled_reader, entry.state is not ModelState.DRAINING, entry.last_used
