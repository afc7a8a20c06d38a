"""Signals, as a queue that the main thread reads."""

import contextlib
import queue
import signal
import time
from collections.abc import Callable, Iterator, Sequence

RELOAD = getattr(signal, "SIGHUP", None)  # Windows has none

_POLL_SECONDS = 0.1  # a signal that reaches another thread does not wake this one


class Signals:
    def __init__(self) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()

    def queued(self, *numbers: signal.Signals | None) -> contextlib.AbstractContextManager[None]:
        """Inside the block, these wait to be read."""
        return handling([number for number in numbers if number is not None], self._received.put)

    def wait(self, seconds: float, goes_on: Callable[[], bool] = lambda: True) -> int | None:
        """The next signal, or None once the time is up or `goes_on` is false."""
        deadline = time.monotonic() + seconds
        while goes_on() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return self._received.get(timeout=_POLL_SECONDS)
        return None


@contextlib.contextmanager
def handling(numbers: Sequence[signal.Signals], handler: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda received, frame: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
