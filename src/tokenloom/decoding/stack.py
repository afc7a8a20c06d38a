"""llguidance recurses as deep as a grammar's references go, and a stack overflow would end the process."""

import contextvars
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


def stack_bytes_for(characters: int) -> int:
    """A stack that is enough for a grammar of this size. Only the part that is touched takes memory."""
    return min((8 + characters * _BYTES_PER_CHARACTER // _MEGABYTE) * _MEGABYTE, _LARGEST)


def with_stack_for(characters: int, work: Callable[[], T]) -> T:
    """Runs `work` on such a stack, under the caller's limits, and waits for it: no thread is left behind."""
    with ThreadPoolExecutor(1) as pool:
        with _lock:  # Python takes a new thread's stack size only from this setting, which is the whole process's
            before = threading.stack_size(stack_bytes_for(characters))
            try:
                result = pool.submit(contextvars.copy_context().run, work)
            finally:
                threading.stack_size(before)
        return result.result()
