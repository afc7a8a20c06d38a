"""Keeps one model's KV cache within the memory that the process's ledger allows it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.protocol import Backend
from tokenloom.engine.scheduler import Scheduler, StepPlan
from tokenloom.engine.sequence import ScheduledSequence

_KEEP_FREE_SECONDS = 1.0  # a page that is freed is often wanted again at once, and fresh memory has to be zeroed
_RETRY_SECONDS = 0.05


class CacheMemory:
    """Stands between the ledger's bytes and the scheduler's pages. Only the engine's thread uses it.

    One that `gives_way` never asks other models for memory.
    """

    def __init__(self, backend: Backend, scheduler: Scheduler, account: MemoryAccount, gives_way: bool = False) -> None:
        self._gives_way = gives_way
        self._backend = backend
        self._scheduler = scheduler
        self._pools = scheduler.cache.pools
        self._account = account
        self._layout = backend.traits.cache
        self._takes_memory = self._layout.bytes_for(1) > 0
        self._is_short = False  # other models hold memory that this one needs
        self._last_given_back = time.monotonic()

    @property
    def seconds_to_sleep(self) -> float | None:
        """How long an engine with nothing to run may sleep before it has to call here again. None for ever."""
        if self._is_short:
            return _RETRY_SECONDS
        return _KEEP_FREE_SECONDS if self._pools.has_unused_memory else None

    def schedule(self, token_budget: int, after_admitting: Callable[[StepPlan], None] = lambda plan: None) -> StepPlan:
        """The scheduler's next plan, with no more pages than the ledger allows."""
        self.give_back()
        with self._within_allowance():
            plan = self._scheduler.admit()
        after_admitting(plan)
        with self._within_allowance():
            self._scheduler.assign(plan, token_budget)
        if (max_bytes := self._pools.max_bytes) is not None:
            could_use_more = max_bytes < sum(pool.count * pool.page_bytes for pool in self._pools.values())
            self._is_short = plan.short_of_pages and could_use_more and not self._gives_way
            self._account.report_shortage(self._is_short)
        return plan

    def hopeless(self) -> list[ScheduledSequence]:
        """The waiting sequences that would not fit however long they waited: a later model's weights are there now."""
        if not self._is_short:
            return []
        most = max(self._account.ledger.cache_budget, self._pools.resident_bytes)
        return [sequence for sequence in self._scheduler.waiting if self._layout.bytes_for(len(sequence.tokens)) > most]

    def give_back(self, at_once: bool = False) -> None:
        """Returns free pages to the system, and idle ones too if another model wants memory."""
        is_wanted = self._account.is_wanted
        if is_wanted:
            self._scheduler.cache.store.evict_all()
        if not self._pools.has_unused_memory:
            return
        # Pages of one kind may have been freed to make room for another.
        is_over_budget = self._pools.max_bytes is not None and self._pools.resident_bytes > self._pools.max_bytes
        now = time.monotonic()
        if at_once or is_wanted or is_over_budget or now >= self._last_given_back + _KEEP_FREE_SECONDS:
            for kind, pool in self._pools.items():
                for page in pool.discard_free():
                    self._backend.discard_page(page, kind)
            self._last_given_back = now
            with self._account.ledger.lock:
                self._account.cache_bytes = self._pools.resident_bytes

    @contextmanager
    def _within_allowance(self) -> Iterator[None]:
        if not self._takes_memory:
            yield
            return
        with self._account.ledger.lock:
            self._pools.max_bytes = max(self._account.allowance, self._pools.resident_bytes)
            yield
            self._account.cache_bytes = self._pools.resident_bytes
