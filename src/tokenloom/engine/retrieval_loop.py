"""The thread of a model that embeds or reranks. It fills each batch from all the requests that wait."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.retrieval import Passage, RetrievalBackend
from tokenloom.engine.stats import Stats
from tokenloom.engine.watchdog import Watchdog
from tokenloom.errors import EngineError, OverloadedError, forget_frames

log = logging.getLogger(__name__)

_BATCH_TOKENS = 768  # enough for the products' full speed; more would only keep a newcomer waiting

Rows = NDArray[np.float32]


@dataclass(eq=False)
class _Job:
    passages: Sequence[Passage]  # none, once it has ended
    future: Future[Rows] = field(default_factory=Future)
    num_taken: int = 0
    rows: list[Rows] = field(default_factory=list)


class RetrievalEngine:
    """Any thread may use the public names, which mean what `Engine`'s do. Its thread owns the backend and the account.

    The backend remembers nothing, so an error in it fails only the requests of that batch.
    """

    failure = None
    is_saving = False

    def __init__(self, backend: RetrievalBackend, account: MemoryAccount, max_waiting: int, watchdog: float) -> None:
        self.stats = Stats()
        self._backend = backend
        self._account = account
        self._max_waiting = max_waiting
        self._watchdog = Watchdog(watchdog)
        self._changed = threading.Condition()  # for the three below
        self._jobs: set[_Job] = set()  # all that have not ended
        self._turns: deque[_Job] = deque()  # those with passages yet to be taken
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="tokenloom-encoder", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    @property
    def memory_bytes(self) -> int:
        return self._account.total_bytes

    @property
    def is_stalled(self) -> bool:
        return self._watchdog.is_overdue

    @property
    def has_stopped(self) -> bool:
        return not self._thread.is_alive()

    def check_capacity(self) -> None:
        """Raises what `submit` would. Call it before the work of tokenizing."""
        if self._stopping:
            raise EngineError("the model is shutting down")
        if len(self._jobs) >= self._max_waiting:
            raise OverloadedError(f"the queue is full: {len(self._jobs)} requests are waiting")

    def submit(self, passages: Sequence[Passage]) -> Future[Rows]:
        """A row for each of at least one passage. Cancelling the future stops the work."""
        job = _Job(passages)
        job.future.add_done_callback(lambda future: self._forget(job))
        with self._changed:
            self.check_capacity()
            self._jobs.add(job)
            self._turns.append(job)
            self._changed.notify()
        return job.future

    def stop(self, seconds: float | None = None) -> bool:
        with self._changed:
            self._stopping = True
            self._changed.notify()
            for job in list(self._jobs):
                _fail(job, "the model is shutting down")
        if threading.current_thread() is not self._thread:  # the garbage collector may call it from anywhere
            self._thread.join(seconds)
        return self.has_stopped

    def _forget(self, job: _Job) -> None:
        with self._changed:
            self._jobs.discard(job)
            self.stats.cancellations += job.future.cancelled()
        job.passages = ()
        job.rows = []

    def _run(self) -> None:
        while batch := self._next_batch():
            started = time.perf_counter()
            try:
                self._compute(batch)
            except Exception as error:
                log.exception("A batch has failed")
                forget_frames(error)
                for job, _ in batch:
                    _fail(job, f"internal error: {error!r}")
            self._watchdog.expect_nothing()
            seconds = time.perf_counter() - started
            self.stats.step_seconds += seconds
            self.stats.backend_seconds += seconds
            del batch
        del self._backend
        self._account.close()

    def _next_batch(self) -> list[tuple[_Job, Passage]]:
        """Requests take turns, a passage each, so a query never waits for a whole corpus. Empty once it is stopping."""
        batch: list[tuple[_Job, Passage]] = []
        num_tokens = 0
        with self._changed:
            self.stats.running = self.stats.waiting = 0
            while not self._stopping and num_tokens < _BATCH_TOKENS and (self._turns or not batch):
                if not self._turns:
                    self._changed.wait()
                    continue
                job = self._turns.popleft()
                for passage in job.passages[job.num_taken : job.num_taken + 1]:  # none, if it has ended
                    batch.append((job, passage))
                    num_tokens += passage.num_tokens
                    job.num_taken += 1
                if job.num_taken < len(job.passages):
                    self._turns.append(job)
            self.stats.running = len(batch)
            self.stats.waiting = sum(max(len(job.passages) - job.num_taken, 0) for job in self._turns)
            return [] if self._stopping else batch

    def _compute(self, batch: list[tuple[_Job, Passage]]) -> None:
        jobs = {job for job, _ in batch}
        with closing(self._backend.run([passage for _, passage in batch])) as work:
            try:
                while not all(job.future.done() for job in jobs):
                    self._watchdog.expect_backend()
                    next(work)
                return
            except StopIteration as end:
                rows = end.value
        for (job, passage), row in zip(batch, rows, strict=True):
            job.rows.append(row)
            self.stats.prompt_tokens += passage.num_tokens
        for job in jobs:
            done = job.rows
            if 0 < len(done) == len(job.passages):
                with suppress(InvalidStateError):  # it has just been cancelled
                    job.future.set_result(np.stack(done))


def _fail(job: _Job, reason: str) -> None:
    with suppress(InvalidStateError):  # it has ended already
        job.future.set_exception(EngineError(reason))
