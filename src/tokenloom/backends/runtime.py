"""What all the models of a process share: the cores and the memory."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom._kernels import ThreadPool
from tokenloom.backends.ledger import MemoryLedger


class Runtime:
    """One thread pool and one ledger. Two pools would spin on the same cores, and slow each other many times over."""

    def __init__(self) -> None:
        self.memory = MemoryLedger()
        self.pool = ThreadPool(1)
        self._turn = threading.Lock()

    @contextmanager
    def turn(self, pool_threads: int | None = None) -> Iterator[None]:
        """The cores, for one call into a backend. A library that has threads of its own leaves the pool as it is.

        Nothing of a request's or an operator's runs inside, so a hung processor never holds up another model.
        """
        with self._turn:
            if pool_threads is not None:
                self.pool.resize(pool_threads)
            yield


_runtimes: dict[int, Runtime] = {}  # by process, since a forked child has none of its parent's threads


def current_runtime() -> Runtime:
    process = os.getpid()
    return _runtimes.get(process) or _runtimes.setdefault(process, Runtime())
