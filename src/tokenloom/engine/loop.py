"""The engine's thread: it takes in requests, runs steps, and hands out events."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenloom.backends.protocol import Backend
from tokenloom.engine import scheduler
from tokenloom.engine.choice import Choice
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.stats import Stats
from tokenloom.engine.step import Step
from tokenloom.engine.stream import EventStream
from tokenloom.errors import EngineError, OverloadedError, TokenloomError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _OpenRequest:
    stream: EventStream
    choices: list[Choice]  # those that have not finished
    held: dict[Choice, None] = field(default_factory=dict)  # those of them that are not with the scheduler


class Engine:
    def __init__(
        self, backend: Backend, planner: scheduler.Scheduler, cost_model: StepCostModel, most_waiting: int = 4096
    ) -> None:
        self.stats = Stats()
        self.failure: BaseException | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self._backend = backend
        self._scheduler = planner
        self._most_waiting = most_waiting
        self._cost_model = cost_model
        self._requests: dict[_OpenRequest, None] = {}
        self._owners: dict[scheduler.ScheduledSequence, tuple[Choice, _OpenRequest]] = {}
        self._lock = threading.Lock()
        self._arrivals: list[_OpenRequest] = []
        self._stopping = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice]) -> EventStream:
        stream = EventStream(self._woken.set)
        with self._lock:
            if self._stopping:
                raise EngineError("the engine has stopped")
            if self.stats.waiting + sum(len(request.choices) for request in self._arrivals) >= self._most_waiting:
                raise OverloadedError(f"the queue is full: {self._most_waiting} sequences are waiting")
            self._arrivals.append(_OpenRequest(stream, list(choices), dict.fromkeys(choices)))
        self._woken.set()
        return stream

    def stop(self, seconds: float | None = None) -> bool:
        """Ends open requests with an error. Returns whether the step in progress ended in time."""
        with self._lock:
            self._stopping = True
        self._woken.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._sync_requests()
                if not self._step():
                    self._woken.wait()
                    self._woken.clear()
        except BaseException as error:
            log.exception("The engine has failed")
            self.failure = error
        with self._lock:
            self._stopping = True
        reason = "the server is shutting down" if self.failure is None else f"the engine has failed: {self.failure!r}"
        for request in [*self._requests, *self._arrivals]:
            request.stream.put([], error=EngineError(reason))
        if self.failure is not None:
            self.on_failure()

    def _sync_requests(self) -> None:
        """Brings the scheduler up to date with arrivals, hang-ups and slow readers."""
        with self._lock:
            self._requests.update(dict.fromkeys(self._arrivals))
            self._arrivals = []
        for request in list(self._requests):
            if request.stream.closed:
                self.stats.cancellations += 1
                self._end(request)
            elif request.stream.is_congested:
                for choice in request.choices:
                    self._hold(choice, request)
            elif request.held:
                self._start(request)
        self._count()

    def _start(self, request: _OpenRequest) -> None:
        try:
            for choice in [choice for choice in request.held if not choice.is_blocked]:
                choice.settle()
                if not choice.finished:
                    choice.propose(self._cost_model.min_accept_prob(len(self._owners) + 1))
                    del request.held[choice]
                    self._owners[choice.sequence] = choice, request
                    self._scheduler.add(choice.sequence)
        except Exception as error:
            self._fail(request, error)
        else:
            self._deliver(request)

    def _hold(self, choice: Choice, request: _OpenRequest) -> None:
        request.held[choice] = None
        if self._owners.pop(choice.sequence, None):
            self._scheduler.remove(choice.sequence)

    def _step(self) -> bool:
        started = time.perf_counter()
        plan = self._scheduler.schedule(self._cost_model.budget)
        if not plan.num_scheduled_tokens:
            return False
        self._count()
        owners = [self._owners[sequence] for sequence in plan.num_scheduled_tokens]
        step = Step(plan, [choice for choice, _ in owners])
        step.run(self._backend)
        self._cost_model.record(step.rows, step.backend_seconds)
        min_accept_prob = self._cost_model.min_accept_prob(len(owners))
        for choice, request in owners:
            if request in self._requests:
                try:
                    step.conclude(choice, self._scheduler)
                    if not choice.finished:
                        choice.propose(min_accept_prob)
                except Exception as error:
                    self._fail(request, error)
        for request in dict.fromkeys(request for _, request in owners):
            if request in self._requests:
                self._deliver(request)
        self.stats.backend_seconds += step.backend_seconds
        self.stats.step_seconds += time.perf_counter() - started
        return True

    def _deliver(self, request: _OpenRequest) -> None:
        events = []
        for choice in request.choices:
            events += choice.transcript.events
            choice.transcript.events.clear()
            if choice.finished:
                self._hold(choice, request)
                del request.held[choice]
        request.choices = [choice for choice in request.choices if not choice.finished]
        if not request.choices:
            self._end(request)
        if events:
            request.stream.put(events, last=not request.choices)

    def _fail(self, request: _OpenRequest, error: Exception) -> None:
        if not isinstance(error, TokenloomError) or error.__cause__ is not None:
            log.error("A request has failed", exc_info=error)
        self._end(request)
        reported = error if isinstance(error, TokenloomError) else EngineError(f"internal error: {error!r}")
        request.stream.put([], error=reported)

    def _end(self, request: _OpenRequest) -> None:
        for choice in request.choices:
            self._hold(choice, request)
        del self._requests[request]
        self._count()

    def _count(self) -> None:
        planner, stats = self._scheduler, self.stats
        stats.running = len(planner.running)
        stats.waiting = len(planner.waiting)
        stats.cache_usage = 1 - planner.pages.available / planner.pages.count
        stats.preemptions = planner.preemptions
