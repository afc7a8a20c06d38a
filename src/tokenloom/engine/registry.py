"""The models that the operator has listed: loaded on first use, and unloaded by least recent use."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenloom.engine.model import Model, load_model
from tokenloom.engine.settings import EngineSettings
from tokenloom.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Entry:
    settings: EngineSettings
    model: Model | None = None
    loading: asyncio.Task[None] | None = None
    users: int = 0


class ModelRegistry:
    """Apart from `preload`, it is used on one event loop. Only listed names reach the disk or the network."""

    def __init__(self, listed: Sequence[EngineSettings], most_loaded: int) -> None:
        self.on_failure: Callable[[], object] = lambda: None
        self._most_loaded = most_loaded
        self._entries: dict[str, _Entry] = {}
        for entry in map(_Entry, listed):
            for name in (entry.settings.name, *entry.settings.loras):
                if self._entries.setdefault(name, entry) is not entry:
                    raise SetupError(f"two models or adapters are named {name}")
        self._resident: dict[_Entry, None] = {}  # loaded or loading, the longest unused first
        self._changed = asyncio.Event()
        self._turnstile = asyncio.Lock()

    @property
    def names(self) -> list[str]:
        """The first is the default."""
        return list(self._entries)

    @property
    def loaded(self) -> list[Model]:
        return [entry.model for entry in self._resident if entry.model is not None]

    @property
    def has_failed(self) -> bool:
        return any(model.engine.failure is not None for model in self.loaded)

    def peek(self, name: str) -> Model | None:
        return self._entries[name].model

    def preload(self, progress: Callable[[float], None]) -> None:
        """Loads the default model."""
        entry = self._entries[self.names[0]]
        self._install(entry, load_model(entry.settings, progress))
        self._resident[entry] = None

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Model]:
        """If all the loaded models are in use, it waits for one to be free, and later requests wait behind it."""
        entry = self._entries[name]
        async with self._turnstile:
            while entry not in self._resident and not self._start_loading(entry):
                self._changed.clear()
                await self._changed.wait()
        entry.users += 1
        try:
            if entry.loading is not None:
                await asyncio.shield(entry.loading)
            assert entry.model is not None, "a load ends with a model or an error"
            yield entry.model.variant(name)
        finally:
            entry.users -= 1
            if entry in self._resident:
                self._resident[entry] = self._resident.pop(entry)
            self._changed.set()

    def _start_loading(self, entry: _Entry) -> bool:
        leaving: list[Model] = []
        if len(self._resident) >= self._most_loaded:
            idle = next((other for other in self._resident if not other.users and other.loading is None), None)
            if idle is None or idle.model is None:
                return False
            leaving, idle.model = [idle.model], None
            del self._resident[idle]
        self._resident[entry] = None
        entry.loading = asyncio.create_task(self._load(entry, leaving))
        return True

    async def _load(self, entry: _Entry, leaving: list[Model]) -> None:
        def swap() -> Model:
            while leaving:  # popped, so that nothing here keeps its memory alive
                log.info("Unloading %s", leaving[-1].name)
                leaving.pop().engine.stop()
                gc.unfreeze()
                gc.collect()
            return load_model(entry.settings)

        try:
            self._install(entry, await asyncio.to_thread(swap))
        except BaseException:
            del self._resident[entry]
            raise
        finally:
            entry.loading = None
            self._changed.set()

    def _install(self, entry: _Entry, model: Model) -> None:
        entry.model = model
        model.engine.on_failure = lambda: self.on_failure()
