"""Keeps one model's KV cache within the memory that the process's ledger allows it."""

import time

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.protocol import Backend
from tokenloom.engine.scheduler import ScheduledSequence, Scheduler, StepPlan

_KEEP_FREE_SECONDS = 1.0  # a page that is freed is often wanted again at once, and fresh memory has to be zeroed
_RETRY_SECONDS = 0.05


class CacheMemory:
    """Stands between the ledger's bytes and the scheduler's pages. Only the engine's thread uses it."""

    def __init__(self, backend: Backend, scheduler: Scheduler, account: MemoryAccount) -> None:
        self._backend = backend
        self._scheduler = scheduler
        self._pool = scheduler.cache.pool
        self._account = account
        self._page_bytes = backend.traits.page_bytes
        self._is_short = False  # other models hold memory that this one needs
        self._last_given_back = time.monotonic()

    @property
    def seconds_to_sleep(self) -> float | None:
        """How long an engine with nothing to run may sleep before it has to call here again. None for ever."""
        if self._is_short:
            return _RETRY_SECONDS
        return _KEEP_FREE_SECONDS if self._pool.has_unused_memory else None

    def schedule(self, token_budget: int) -> StepPlan:
        """The scheduler's next plan, with no more pages than the ledger allows."""
        self._give_back()
        if not self._page_bytes:
            return self._scheduler.schedule(token_budget)
        with self._account.ledger.lock:
            self._pool.max_resident = self._account.allowance // self._page_bytes
            plan = self._scheduler.schedule(token_budget)
            self._account.cache_bytes = self._pool.num_resident * self._page_bytes
        self._is_short = plan.short_of_pages and self._pool.max_resident < self._pool.count
        self._account.report_shortage(self._is_short)
        return plan

    def hopeless(self) -> list[ScheduledSequence]:
        """The waiting sequences that would not fit however long they waited: a later model's weights are there now."""
        if not self._is_short:
            return []
        most = max(self._account.ledger.cache_budget // self._page_bytes, self._pool.num_resident)
        return [sequence for sequence in self._scheduler.waiting if self._pool.needed(len(sequence.tokens)) > most]

    def _give_back(self) -> None:
        is_wanted = self._account.is_wanted
        if is_wanted:
            self._scheduler.cache.evict_idle(keep=0)
        now = time.monotonic()
        if self._pool.has_unused_memory and (is_wanted or now >= self._last_given_back + _KEEP_FREE_SECONDS):
            for page in self._pool.discard_free():
                self._backend.discard_page(page)
            self._last_given_back = now
