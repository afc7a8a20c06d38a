"""Stopping a request's preparation when its client has gone or its time is up.

Python cannot stop a thread from outside, so every loop that a request can make long calls `check`. The limits travel
in context variables: code between the caller and the loop need not know about them.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class Abandoned(BaseException):
    """Nobody wants the result any more. Like asyncio's CancelledError, it passes through `except Exception`."""


class OutOfTime(BaseException):
    """The `time_limit` has passed. Whoever set it catches this."""


def check() -> None:
    """Raises Abandoned or OutOfTime if the work should stop. It takes well under a microsecond."""
    event = _abandoned.get()
    if event is not None and event.is_set():
        raise Abandoned
    if time.monotonic() >= _deadline.get():
        raise OutOfTime


@contextmanager
def cancellable() -> Iterator[None]:
    """Threads that were started from inside with a copy of the context are abandoned once the block is left."""
    event = threading.Event()
    before = _abandoned.set(event)
    try:
        yield
    finally:
        event.set()
        _abandoned.reset(before)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    before = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(before)
