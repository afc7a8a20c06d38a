"""The events of one request, on their way from the engine's thread to their reader."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from tokenloom.events import Progress, Prompt, Report

# In the units of `weight`, each of which takes a few microseconds to write and some hundred bytes to hold.
_MOST_UNREAD = 32_768  # past this, the request is paused until its reader has caught up
_BATCH = 1024
_WEIGHT_OF_AN_EVENT = 8
_CHARACTERS_FOR_A_UNIT = 256


def weight(event: Report) -> int:
    """A measure of an event's size: its logprobs, any echoed prompt, and a little for itself."""
    if isinstance(event, Progress):
        return _WEIGHT_OF_AN_EVENT
    echoed = len(event.text) // _CHARACTERS_FOR_A_UNIT if isinstance(event, Prompt) else 0
    return _WEIGHT_OF_AN_EVENT + echoed + sum(1 + len(token.top) for token in event.tokens)


class EventStream:
    """Read it once, with `for` or `async for`, and close it. Closing it early cancels the work.

    It gives events in small batches: only a single event can be large. If the request fails, it raises the error after
    the events that came before.
    """

    def __init__(self) -> None:
        self.closed = False
        self.wake_engine: Callable[[], None] = _nothing  # called when it is closed, or is no longer congested
        self._wake_reader: Callable[[], object] = _nothing
        self._lock = threading.RLock()  # the garbage collector may close an abandoned stream while it is held
        self._events: deque[tuple[Report, int]] = deque()  # each with its weight
        self._unread = 0
        self._is_congested = False
        self._ended = False
        self._error: Exception | None = None

    @property
    def is_congested(self) -> bool:
        return self._is_congested

    def put(self, events: list[Report]) -> None:
        weighed = [(event, weight(event)) for event in events]
        with self._lock:
            if self._ended or self.closed:
                return
            self._events += weighed
            self._unread += sum(size for _, size in weighed)
            if self._unread > _MOST_UNREAD:
                self._is_congested = True
        self._notify()

    def end(self, error: Exception | None = None) -> None:
        """No more events come. Any thread may call it, and only the first call counts."""
        with self._lock:
            if self._ended:
                return
            self._ended = True
            self._error = error
            self.wake_engine = _nothing  # it refers to the request, which refers to this stream
        self._notify()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._events.clear()
        self.wake_engine()

    def __iter__(self) -> Iterator[list[Report]]:
        arrived = threading.Event()
        self._wake_reader = arrived.set
        while (events := self._take()) is not None:
            if events:
                yield events
            else:
                arrived.wait()
                arrived.clear()

    async def __aiter__(self) -> AsyncIterator[list[Report]]:
        arrived = asyncio.Event()
        loop = asyncio.get_running_loop()
        self._wake_reader = lambda: loop.call_soon_threadsafe(arrived.set)
        while (events := self._take()) is not None:
            if events:
                yield events
                if self._events:
                    await asyncio.sleep(0)  # a backlog takes turns with the loop's other work
            else:
                await arrived.wait()
                arrived.clear()

    def _notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            self._wake_reader()

    def _take(self) -> list[Report] | None:
        """The next batch, which is empty if it has yet to come; None at the end."""
        batch: list[Report] = []
        with self._lock:
            if self._ended and not self._events:
                if self._error is not None:
                    raise self._error
                return None
            taken = 0
            while self._events and taken < _BATCH:
                event, size = self._events.popleft()
                batch.append(event)
                taken += size
            self._unread -= taken
            # Not before half has gone, or a slow reader would have the request stop and start at every step.
            has_caught_up = self._is_congested and self._unread <= _MOST_UNREAD // 2
            if has_caught_up:
                self._is_congested = False
        if has_caught_up:
            self.wake_engine()
        return batch


def _nothing() -> None:
    pass
