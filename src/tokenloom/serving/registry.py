"""A server's models: loaded on first use, and unloaded when they have been idle or their place is needed."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Literal

from tokenloom.backends.runtime import current_runtime
from tokenloom.engine.stats import Stats
from tokenloom.errors import SetupError, TokenloomError, forget_frames
from tokenloom.serving.backend_selection import Progress
from tokenloom.serving.catalog import Catalog
from tokenloom.serving.directory import ModelDirectory
from tokenloom.serving.loading import open_loader
from tokenloom.serving.model import Model
from tokenloom.serving.residence import KeepAlive, Loaded, ModelState, Residence

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02  # engines change on their own threads, so whoever waits for one has to look
_EXPIRY_POLL_SECONDS = 0.2
CLOSING_SECONDS = 10.0  # a stalled engine's memory is freed only if its thread ever returns
_NO_WISH = KeepAlive()

Health = Literal["ok", "loading", "stalled", "failed"]


class ModelRegistry:
    """Apart from `preload` and `close`, it is used on one event loop. Only listed names reach the disk or the network.

    A request for a loaded model waits for no other, and a model's failure leaves the others as they are.
    """

    def __init__(self, catalog: Catalog, max_loaded: int) -> None:
        self.directory = ModelDirectory(catalog, self.watch_expiry)
        self.max_loaded = max_loaded
        self.is_starting = False  # while it is set, another thread may be inside `preload`, so requests have to wait
        self._closing: list[Loaded] = []  # unloaded, though a thread of theirs may be stuck and hold their memory
        self._past_stats: dict[str, Stats] = {}  # of each model's earlier engines
        self._one_load_at_a_time = asyncio.Lock()
        self._freeing: set[asyncio.Task[None]] = set()  # each waits for an unloaded model's memory
        self._states_checked = asyncio.Event()  # set for an instant, to wake the requests for a draining model
        self._expiry_timer: asyncio.TimerHandle | None = None

    @property
    def loaded(self) -> list[Loaded]:
        return [model for entry in self.directory.entries if (model := entry.model) is not None]

    def state(self, name: str) -> ModelState:
        self._notice_failures()
        return self.directory[name].state

    def stats(self) -> dict[str, Stats]:
        """Of each model that has been loaded. Its counters go on from one load to the next."""
        found = dict(self._past_stats)
        for model in self.loaded:
            found[model.name] = model.engine.stats.counting_on_from(found.get(model.name, Stats()))
        return found

    def health(self) -> Health:
        """A stalled engine needs a new process. A named model's failure counts only if there is no other to serve."""
        if self.is_starting:
            return "loading"
        self._notice_failures()
        self._forget_closed()
        if any(model.is_stalled for model in (*self.loaded, *self._closing)):
            return "stalled"
        return "failed" if self._have_all_failed() else "ok"

    def preload(self, progress: Progress, name: str) -> None:
        """Loads a model before any request is served."""
        entry = self.directory[name]
        loader = open_loader(entry.listing.settings)
        entry.task = loader.task
        entry.enter(loader.load(progress))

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
    async def use(self, name: str, keep_alive: KeepAlive = _NO_WISH) -> AsyncIterator[Loaded]:
        """The model, loaded if need be. It stays loaded inside the block, and then while its engine has requests."""
        entry = self.directory[name]
        self._notice_failures()
        # While a stalled reader keeps a draining model loaded anyway, turning others away from it would gain nothing.
        while entry.state is ModelState.DRAINING and not entry.has_stalled_reader:
            await self._states_checked.wait()
            self._notice_failures()
        entry.users += 1
        try:
            model = entry.model
            if model is None:
                loading = entry.loading or self._start_loading(entry)
                outcome = await asyncio.shield(loading)
                if isinstance(outcome, str):
                    raise SetupError(outcome)
                model = outcome
            entry.note_wish(keep_alive)
            yield model.variant(name) if isinstance(model, Model) else model
        finally:
            entry.users -= 1
            entry.last_used = time.monotonic()
            self.watch_expiry()

    async def unload(self, name: str) -> None:
        """Returns once its open requests have ended and its memory is free. It stays listed."""
        entry = self.directory[name]
        try:
            while (entry.model or entry.loading) and not entry.can_unload:
                if entry.model is not None:
                    entry.state = ModelState.DRAINING
                await asyncio.sleep(_POLL_SECONDS)
                self._wake_waiters()
            if entry.model is not None:
                await asyncio.shield(self._unload(entry, "as a request has asked"))
        finally:
            self._stop_draining([entry])

    def watch_expiry(self) -> None:
        """Call it whenever a model may have got a limit on its stay."""
        if self._expiry_timer is None and any(entry.may_expire for entry in self.directory.entries):
            loop = asyncio.get_running_loop()
            self._expiry_timer = loop.call_later(_EXPIRY_POLL_SECONDS, self._expire, context=contextvars.Context())

    def _expire(self) -> None:
        self._expiry_timer = None
        for entry in [entry for entry in self.directory.entries if entry.may_expire]:
            if not entry.can_unload:
                entry.last_used = time.monotonic()
            elif not entry.seconds_left:
                idle = f"after {entry.keep_alive:g} idle seconds"
                self._unload(entry, "which is no longer listed as it was" if entry.is_retired else idle)
        self.watch_expiry()

    def _have_all_failed(self) -> bool:
        listed = self.directory.listed
        return not self.directory.catalog.is_open and all(entry.has_failed for entry in listed)

    def _notice_failures(self) -> None:
        for entry in self.directory.entries:
            if entry.model is not None and entry.model.engine.failure is not None:
                self._keep_stats(entry.model)
                entry.leave(ModelState.FAILED)  # a failed engine has freed its own memory
                if self._have_all_failed():
                    self._start_loading(entry)  # a load balancer would send no request to do it

    def _start_loading(self, entry: Residence) -> asyncio.Task[Loaded | str]:
        self.directory.keep(entry)
        entry.state = ModelState.LOADING
        entry.loading = asyncio.create_task(self._load(entry), context=contextvars.Context())
        return entry.loading

    async def _load(self, entry: Residence) -> Loaded | str:
        """It runs apart from any request, so no hang-up leaves a model half loaded."""
        try:
            # First, so that a broken one evicts nothing.
            loader = await asyncio.to_thread(open_loader, entry.listing.settings)
            # A model that embeds takes no place, so if it fits it need not wait for a chat model to drain or load.
            needs_turn = loader.task == "generate" or not current_runtime().memory.fits(loader.weight_bytes)
            async with self._one_load_at_a_time if needs_turn else nullcontext():
                if needs_turn and not await self._make_room(entry, loader.weight_bytes, loader.task == "generate"):
                    entry.state = ModelState.LISTED
                    return "nobody waits for the model any more"
                model: Loaded = await asyncio.to_thread(lambda: loader.load())
        except Exception as error:
            is_expected = isinstance(error, TokenloomError)
            reason = str(error) if is_expected else f"internal error: {type(error).__name__}"
            log.error("%s cannot be loaded: %s", entry.name, reason, exc_info=not is_expected)
            forget_frames(error)
            entry.leave(ModelState.FAILED)
            return reason
        finally:
            entry.loading = None
        entry.enter(model)
        self.watch_expiry()
        return model

    async def _make_room(self, newcomer: Residence, weight_bytes: int, is_counted: bool) -> bool:
        """Unloads models until one more fits, by count and by memory. False if its requests have all hung up.

        Only models that generate are counted, so that retrieval never takes a chat model's place.
        """
        memory = current_runtime().memory
        try:
            while True:
                while self._freeing:
                    await asyncio.wait(self._freeing)
                resident = [entry for entry in self.directory.entries if entry.model is not None]
                counted = [entry for entry in resident if isinstance(entry.model, Model)]
                are_too_many = is_counted and len(counted) >= self.max_loaded
                if not resident or (not are_too_many and memory.fits(weight_bytes)):
                    return True
                if not newcomer.users:
                    return False
                victim = min(counted if are_too_many else resident, key=Residence.unloading_order)
                if victim.can_unload:
                    need = "place (see --max-loaded-models)" if are_too_many else "memory"
                    self._unload(victim, f"since {newcomer.name} needs its {need}")
                else:
                    if victim.state is not ModelState.DRAINING:
                        log.info("%s waits for the open requests of %s to end", newcomer.name, victim.name)
                    for entry in resident:
                        entry.state = ModelState.DRAINING if entry is victim else ModelState.READY
                    self._wake_waiters()
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._stop_draining(self.directory.entries)

    def _stop_draining(self, entries: Sequence[Residence]) -> None:
        for entry in entries:
            if entry.state is ModelState.DRAINING:
                entry.state = ModelState.READY
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._states_checked.set()
        self._states_checked.clear()

    def _unload(self, entry: Residence, reason: str) -> asyncio.Task[None]:
        """The model is gone at once. The task ends when its memory is free."""
        model = entry.model
        assert model is not None, "only a loaded model is unloaded"
        log.info("Unloading %s, %s", model.name, reason)
        self._keep_stats(model)
        entry.leave(ModelState.LISTED)
        self._closing.append(model)
        task = asyncio.create_task(self._free(model))
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)
        return task

    async def _free(self, model: Loaded) -> None:
        await asyncio.to_thread(model.close, CLOSING_SECONDS)
        self._forget_closed()

    def _keep_stats(self, model: Loaded) -> None:
        total = model.engine.stats.counting_on_from(self._past_stats.get(model.name, Stats()))
        self._past_stats[model.name] = Stats().counting_on_from(total)

    def _forget_closed(self) -> None:
        self._closing = [model for model in self._closing if model.is_stalled or not model.engine.has_stopped]
