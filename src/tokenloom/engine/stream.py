"""The events of one request, on their way from the engine's thread to their reader."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator

from tokenloom.events import Event

_MOST_UNREAD = 4096  # events; past this the request is paused until its reader catches up


class EventStream:
    """Read it once, with `for` or `async for`, and close it. Closing it early cancels the work."""

    def __init__(self, wake_engine: Callable[[], None]) -> None:
        self.closed = False
        self._wake_engine = wake_engine
        self._wake_reader: Callable[[], object] = lambda: None
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._ended = False
        self._error: Exception | None = None

    @property
    def is_congested(self) -> bool:
        return len(self._events) > _MOST_UNREAD

    def put(self, events: list[Event], last: bool = False, error: Exception | None = None) -> None:
        with self._lock:
            self._events += events
            self._ended, self._error = last or error is not None, error
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            self._wake_reader()

    def close(self) -> None:
        self.closed = True
        if not self._ended:
            self._wake_engine()

    def __iter__(self) -> Iterator[list[Event]]:
        arrived = threading.Event()
        self._wake_reader = arrived.set
        while (events := self._take()) is not None:
            if events:
                yield events
            else:
                arrived.wait()
                arrived.clear()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        arrived, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake_reader = lambda: loop.call_soon_threadsafe(arrived.set)
        while (events := self._take()) is not None:
            if events:
                yield events
            else:
                await arrived.wait()
                arrived.clear()

    def _take(self) -> list[Event] | None:
        with self._lock:
            congested = self.is_congested
            events, self._events = self._events, []
            ended, error = self._ended, self._error
        if congested:
            self._wake_engine()
        if error is not None and not events:
            raise error
        return None if ended and not events else events
