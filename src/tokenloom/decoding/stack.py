"""llguidance recurses as deep as a grammar's references go, and a stack overflow would end the process."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_BYTES_PER_CHARACTER = 512
_MEGABYTE = 1 << 20
_LARGEST = (255 if os.name == "nt" else 1024) * _MEGABYTE
_lock = threading.Lock()


def with_stack_for(characters: int, seconds: float, work: Callable[[], T]) -> T:
    """Runs `work` on a stack in proportion to a grammar's size. Only the part that it touches takes memory.

    Past `seconds` it raises TimeoutError; the work cannot be stopped, but llguidance's own limits end it.
    """
    size = min((8 + characters * _BYTES_PER_CHARACTER // _MEGABYTE) * _MEGABYTE, _LARGEST)
    pool = ThreadPoolExecutor(1)
    with _lock:
        before = threading.stack_size(size)
        try:
            result = pool.submit(work)
        finally:
            threading.stack_size(before)
    pool.shutdown(wait=False)
    return result.result(seconds)
