"""What all the models of a process share: the cores and the memory."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tokenloom.backends import machine, topology
from tokenloom.backends.ledger import MemoryLedger
from tokenloom.thread_pool import pool_turn


class Cores:
    """The threads that one model runs on. By default there is one for each physical core."""

    def __init__(self, threads: int | None = None, pin: bool = True) -> None:
        self.threads = threads or machine.physical_cores()
        self.placement = topology.placement(self.threads) if pin else []

    def turn(self) -> AbstractContextManager[None]:
        """The process's pool, in this shape, for one call into the kernels."""
        return current_runtime().turn(self)


class Runtime:
    """The ledger of the memory, and the turns that models take on the thread pool."""

    def __init__(self) -> None:
        self.memory = MemoryLedger()
        self._cores: Cores | None = None  # whose shape the pool has

    @contextmanager
    def turn(self, cores: Cores | None = None) -> Iterator[None]:
        """The cores, for one call into a backend. A library that has threads of its own leaves the pool as it is.

        Nothing of a request's or an operator's runs inside, so a hung processor never holds up another model.
        """
        with pool_turn() as pool:
            if cores is not None and cores is not self._cores:
                self._cores = None  # in case threads cannot be made
                pool.resize(cores.threads, cores.placement)
                self._cores = cores
            yield


_runtimes: dict[int, Runtime] = {}  # by process, as the pool is


def current_runtime() -> Runtime:
    process = os.getpid()
    return _runtimes.get(process) or _runtimes.setdefault(process, Runtime())
