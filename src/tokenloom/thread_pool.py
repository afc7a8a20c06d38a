"""The process's one pool of native threads. Two would spin on the same cores, and slow each other many times over."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom._kernels import ThreadPool

_pools: dict[int, tuple[ThreadPool, threading.Lock]] = {}  # by process: a forked child has none of its parent's threads


def process_pool() -> ThreadPool:
    """The pool, which may be used only inside `pool_turn`."""
    return _own()[0]


@contextmanager
def pool_turn() -> Iterator[ThreadPool]:
    """The pool, as large as its last user made it, for one call into the kernels. Turns do not nest."""
    pool, lock = _own()
    with lock:
        yield pool


def _own() -> tuple[ThreadPool, threading.Lock]:
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, (ThreadPool(1), threading.Lock()))
