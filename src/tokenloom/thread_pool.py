"""The process's one pool of native threads. Two would spin on the same cores, and slow each other many times over."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tokenloom._kernels import ThreadPool


class _Shared:
    def __init__(self) -> None:
        self.pool = ThreadPool(1)
        self.turn = threading.Lock()
        self.next_turn = threading.Lock()


_pools: dict[int, _Shared] = {}  # by process: a forked child has none of its parent's threads


def process_pool() -> ThreadPool:
    """The pool, which may be used only inside `pool_turn`."""
    return _own().pool


@contextmanager
def pool_turn() -> Iterator[ThreadPool]:
    """The pool, as large as its last user made it, for one call into the kernels. Turns do not nest."""
    shared = _own()
    with ExitStack() as held:
        # Whoever waits has the next turn. With one lock, a thread that asks again at once would mostly get it back.
        with shared.next_turn:
            held.enter_context(shared.turn)
        yield shared.pool


def _own() -> _Shared:
    process = os.getpid()
    return _pools.get(process) or _pools.setdefault(process, _Shared())
