"""The engine's thread: it takes in requests, runs steps, and hands out events."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.protocol import Backend
from tokenloom.engine.cache_memory import CacheMemory
from tokenloom.engine.choice import Choice, Phase
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.disk_cache import DiskCache
from tokenloom.engine.drafting.drafter import Drafter
from tokenloom.engine.image_queue import ImageQueue, Tower
from tokenloom.engine.request import NEXT_STATUSES, Request, RequestStatus
from tokenloom.engine.scheduler import Scheduler, StepPlan
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.stats import Stats
from tokenloom.engine.step import ChoiceStep, Step
from tokenloom.engine.stream import EventStream
from tokenloom.engine.watchdog import Watchdog
from tokenloom.errors import EngineError, OverloadedError, RequestError, TokenloomError, forget_frames
from tokenloom.events import Progress, Report

log = logging.getLogger(__name__)

_MOST_ENCODING_SECONDS = 0.25  # between two steps


class Engine:
    """Runs one model. Any thread may use the public names; all the rest belongs to the engine's own thread.

    That thread owns the backend, the drafter, the tower and the account, and closes them when it ends. An error in a
    choice or an image fails its request. Any other fails the engine: `failure` is set, and every request gets an error.
    """

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        cost_model: StepCostModel,
        account: MemoryAccount,
        max_waiting: int = 4096,
        watchdog_seconds: float = 10.0,
        drafter: Drafter | None = None,
        disk: DiskCache | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.stats = Stats()
        self.failure: str | None = None
        self.max_choices = max_waiting + scheduler.max_running  # unfinished ones, in all requests together
        self._backend = backend
        self._scheduler = scheduler
        self._cost_model = cost_model
        self._drafter = drafter
        self._disk = disk
        self._account = account
        self._memory = CacheMemory(backend, scheduler, account)
        self._watchdog = Watchdog(watchdog_seconds)
        self._max_waiting = max_waiting
        self._choices: dict[ScheduledSequence, Choice] = {}  # of the sequences that the scheduler has
        self._owners: dict[ScheduledSequence, Request] = {}
        self._woken = threading.Event()
        account.wake_engine = self._woken.set
        self._images = ImageQueue(tower, self.stats, self._woken.set) if tower else None

        self._lock = threading.RLock()  # for the four below; a finalizer may call `stop` while it is held
        self._requests: dict[Request, None] = {}  # all that have not ended
        self._changed: dict[Request, None] = {}  # those that the engine's thread has to look at
        self._num_unfinished = 0
        self._stopping = False

        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def memory_bytes(self) -> int:
        return self._account.total_bytes

    @property
    def is_stalled(self) -> bool:
        """Whether its thread has been at one thing, such as a logits processor, for far too long."""
        return self._watchdog.is_overdue

    @property
    def is_saving(self) -> bool:
        """Whether pages of the prefix cache have yet to reach the disk."""
        return self._disk is not None and not (self.has_stopped or self._disk.writer.is_idle)

    @property
    def has_stopped(self) -> bool:
        """Whether its thread has ended, and so has freed the model's memory."""
        return not self._thread.is_alive()

    def check_capacity(self, num_choices: int) -> None:
        """Raises what `submit` would for so many choices. Call it before the work of preparing them."""
        if num_choices > self.max_choices:
            message = f"the request has {num_choices} choices, and the queue has room for {self.max_choices}"
            raise RequestError(message, "n")
        if self._stopping:
            raise EngineError(self._reason_for_stopping())
        if self.is_stalled:
            raise EngineError("the engine is stalled")
        waiting = self._num_unfinished - self.stats.running
        if waiting >= self._max_waiting or self._num_unfinished + num_choices > self.max_choices:
            raise OverloadedError(f"the queue is full: {waiting} sequences are waiting, of at most {self._max_waiting}")

    def submit(self, request: Request) -> EventStream:
        """The caller has to close the stream."""
        with self._lock:
            self.check_capacity(request.num_unfinished)
            self._requests[request] = None
            self._num_unfinished += request.num_unfinished
            request.stream.wake_engine = partial(self._look_at, request)
        self._look_at(request)
        return request.stream

    def stop(self, seconds: float | None = None) -> bool:
        """Ends open requests with an error at once. Returns whether the model's memory was freed within `seconds`."""
        self._refuse_all()
        self._woken.set()
        if threading.current_thread() is not self._thread:  # the garbage collector may call it from anywhere
            self._thread.join(seconds)
        return self.has_stopped

    def _look_at(self, request: Request) -> None:
        with self._lock:
            self._changed[request] = None
        self._woken.set()

    def _reason_for_stopping(self) -> str:
        return "the model is shutting down" if self.failure is None else f"the engine has failed: {self.failure}"

    def _refuse_all(self) -> None:
        with self._lock:
            self._stopping = True
            requests = list(self._requests)
        for request in requests:
            request.stream.end(EngineError(self._reason_for_stopping()))

    def _run(self) -> None:
        try:
            while True:
                self._woken.clear()
                if self._stopping:
                    break
                self._watchdog.expect_python()
                self._sync_requests()
                started = time.perf_counter()
                has_run = self._step()
                has_run |= self._encode_images(time.perf_counter() - started)
                if self._drafter:
                    self._drafter.settle(set(self._scheduler.running))
                if not has_run:
                    self._watchdog.expect_nothing()
                    self._woken.wait(self._memory.seconds_to_sleep)
        except BaseException as error:
            log.exception("The engine has failed")
            self.failure = repr(error)
            forget_frames(error)
        self._watchdog.expect_nothing()
        self._refuse_all()
        for held in (self._requests, self._changed, self._choices, self._owners):
            held.clear()
        if self._drafter:
            self._drafter.close()
        if self._images:
            self._images.close()
        self._backend.close()
        self._account.close()
        if self._disk:
            self._disk.close()

    def _set_status(self, request: Request, status: RequestStatus, error: Exception | None = None) -> None:
        """The one place where a request's status changes, and with it what the request holds."""
        before = request.status
        assert status in NEXT_STATUSES[before], f"a request cannot go from {before} to {status}"
        request.status = status
        if before is RequestStatus.ACTIVE:
            for sequence in request.sequences.values():
                self._scheduler.remove(sequence)
                del self._choices[sequence], self._owners[sequence]
        if before is RequestStatus.PAUSED:
            self.stats.paused_requests -= 1

        if status is RequestStatus.ACTIVE:
            for choice in request.sequences:
                self._schedule(request, choice)
        elif status is RequestStatus.PAUSED:
            self.stats.paused_requests += 1
        else:
            if status is RequestStatus.ABORTED:
                self.stats.cancellations += 1
            with self._lock:
                del self._requests[request]
                self._num_unfinished -= request.num_unfinished
            request.clear()
            self._update_gauges()  # first, so that whoever sees the end also sees its place free
            request.stream.end(error)

    def _schedule(self, request: Request, choice: Choice) -> None:
        sequence = request.sequences[choice]
        self._choices[sequence] = choice
        self._owners[sequence] = request
        self._scheduler.add(sequence)

    def _sync_requests(self) -> None:
        """Brings the scheduler up to date with arrivals, hang-ups, readers that have caught up, and freed places."""
        with self._lock:
            changed = self._changed
            self._changed = {}
        for request in changed:
            if request.has_ended:
                continue
            if request.stream.closed:
                self._set_status(request, RequestStatus.ABORTED)
            elif not request.stream.is_congested:
                if request.status is not RequestStatus.ACTIVE:
                    self._set_status(request, RequestStatus.ACTIVE)
                self._open_choices(request)

    def _open_choices(self, request: Request) -> None:
        try:
            choices = request.open_choices()
            for choice in choices:
                self._watchdog.expect_python()
                sequence = choice.start(self._cost_model.min_accept_prob(len(self._scheduler.running) + 1))
                if sequence is not None:
                    request.sequences[choice] = sequence
                    self._schedule(request, choice)
        except Exception as error:
            self._fail(request, error)
        else:
            self._deliver(request, choices)

    def _step(self) -> bool:
        """Returns whether there was anything to run."""
        started = time.perf_counter()
        costs = self._cost_model
        is_answering = any(each.num_computed >= len(each.tokens.prompt) for each in self._scheduler.running)
        plan = self._memory.schedule(costs.token_budget if is_answering else costs.prompt_budget, self._fill_pages)
        self._update_gauges()
        if not plan.num_scheduled_tokens:
            for request in {self._owners[sequence] for sequence in self._memory.hopeless()}:
                self._fail(request, OverloadedError("the loaded models leave too little memory for this request"))
                self._woken.set()  # those behind it may fit
            # Those that wait for an image are woken; the others are being restored, or get their room in the next turn.
            return any(each.ready_until > each.num_computed for each in self._scheduler.running)
        tables = [sequence.table for sequence in plan.num_scheduled_tokens]
        step = Step(self._backend, self._drafter, self._images, self._watchdog, self.stats)
        step.run(plan, self._choices)
        self._watchdog.expect_python()
        costs.record(sum(len(part.span.tokens) for part in step.parts), step.backend_seconds)

        parts: dict[Request, list[ChoiceStep]] = {}
        for part in step.parts:
            parts.setdefault(self._owners[part.sequence], []).append(part)
        min_accept_prob = costs.min_accept_prob(len(step.parts))
        for request, own in parts.items():
            self._conclude(request, own, min_accept_prob)
        if self._disk:
            self._disk.save(tables)
        self.stats.backend_seconds += step.backend_seconds + (self._drafter.seconds if self._drafter else 0.0)
        self.stats.step_seconds += time.perf_counter() - started
        return True

    def _fill_pages(self, plan: StepPlan) -> None:
        """Gives the sequences that have just been admitted what the prefix cache has for them."""
        self._watchdog.expect_backend()
        for kind, source, target in plan.copies:
            self._backend.copy_page(source, target, kind)
        if self._disk:
            self._disk.restore()
        self._watchdog.expect_python()
        if self._images:
            self._images.hold_back(self._scheduler.running)

    def _encode_images(self, step_seconds: float) -> bool:
        """Images get as much time as the step took, so streams go on at half speed. Returns whether there were any."""
        if self._images is None or not self._images.has_work:
            return False
        self._watchdog.expect_backend()
        failed = self._images.encode(min(step_seconds, _MOST_ENCODING_SECONDS))
        self._watchdog.expect_python()
        for sequence, error in failed.items():
            if sequence in self._owners:
                self._fail(self._owners[sequence], error)
        return True

    def _conclude(self, request: Request, parts: list[ChoiceStep], min_accept_prob: float) -> None:
        if errors := [part.error for part in parts if part.error is not None]:
            self._fail(request, errors[0])
            for other in errors[1:]:
                forget_frames(other)
            return
        try:
            results = [part.choice.step_result(min_accept_prob) for part in parts]
        except Exception as error:
            self._fail(request, error)
            return
        for part, result in zip(parts, results, strict=True):
            self._scheduler.update(part.sequence, part.fed, result)
            if result.finished:
                del request.sequences[part.choice], self._choices[part.sequence], self._owners[part.sequence]
        self._deliver(request, [part.choice for part in parts], _progress(request, parts))

    def _deliver(self, request: Request, choices: list[Choice], progress: Sequence[Progress] = ()) -> None:
        """Hands over these choices' events, and settles what becomes of the request."""
        events: list[Report] = [*progress, *(event for choice in choices for event in choice.take_events(self.stats))]
        if num_finished := sum(1 for choice in choices if choice.phase is Phase.FINISHED):
            request.num_unfinished -= num_finished
            with self._lock:
                self._num_unfinished -= num_finished
        if events:
            request.stream.put(events)
        if request.num_unfinished == 0:
            self._set_status(request, RequestStatus.FINISHED)
        elif request.stream.is_congested:
            self._set_status(request, RequestStatus.PAUSED)
        elif request.can_open_more:
            self._look_at(request)

    def _fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, TokenloomError) or error.__cause__ is not None:
            log.error("A request has failed", exc_info=error)
        forget_frames(error)
        reported = error if isinstance(error, TokenloomError) else EngineError(f"internal error: {error!r}")
        self._set_status(request, RequestStatus.FAILED, reported)

    def _update_gauges(self) -> None:
        pools = self._scheduler.cache.pools.values()
        self.stats.running = len(self._scheduler.running)
        self.stats.waiting = self._num_unfinished - self.stats.running
        self.stats.cache_usage = max(pool.num_used / pool.count for pool in pools if pool.count)
        self.stats.preemptions = self._scheduler.preemptions


def _progress(request: Request, parts: list[ChoiceStep]) -> list[Progress]:
    if not request.reports_prompts:
        return []
    found = (part.choice.progress(part.span.start + len(part.fed), request.reports_every_step) for part in parts)
    return [progress for progress in found if progress is not None]
