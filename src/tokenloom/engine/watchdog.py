"""Tells other threads whether a thread, such as the engine's, is stuck."""

import math
import time

_BACKEND_PATIENCE = 30  # a large model's step can be slow, and may wait its turn behind another model's


class Watchdog:
    """The watched thread says what it is about to do. Any thread may ask whether that is overdue."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due = math.inf

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due

    def expect_python(self) -> None:
        self._due = time.monotonic() + self._seconds

    def expect_backend(self) -> None:
        self._due = time.monotonic() + self._seconds * _BACKEND_PATIENCE

    def expect_nothing(self) -> None:
        self._due = math.inf
