"""Keeps logits processors that hang as they are made from taking every thread that prepares requests."""

import contextlib
import queue
from collections.abc import Iterator

from tokenloom import cancellation
from tokenloom.engine.watchdog import Watchdog
from tokenloom.errors import EngineError

_SLOTS = 8
_POLL_SECONDS = 0.05


class ConstructorSlots:
    """A request's first processors are made before it is submitted, so that wrong args are a 400 even on a stream.

    That is the operator's own code, outside the engine's watchdog, and it cannot be stopped. So only a few of a model's
    threads are inside it at once, each with a watchdog of its own. Any thread may use this.
    """

    def __init__(self, watchdog_seconds: float) -> None:
        self._watchdogs = [Watchdog(watchdog_seconds) for _ in range(_SLOTS)]
        self._free: queue.SimpleQueue[Watchdog] = queue.SimpleQueue()
        for watchdog in self._watchdogs:
            self._free.put(watchdog)

    @property
    def is_stalled(self) -> bool:
        return any(watchdog.is_overdue for watchdog in self._watchdogs)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Waits for a slot. It raises once all of them are stuck."""
        watchdog = self._wait()
        watchdog.expect_python()
        try:
            yield
        finally:
            watchdog.expect_nothing()
            self._free.put(watchdog)

    def _wait(self) -> Watchdog:
        while not all(watchdog.is_overdue for watchdog in self._watchdogs):
            cancellation.check()
            with contextlib.suppress(queue.Empty):
                return self._free.get(timeout=_POLL_SECONDS)
        raise EngineError("logits processors are stalled in their constructors")
