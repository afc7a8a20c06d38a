"""The engine's thread: it takes in requests, runs steps, and hands out events."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenloom.backends.protocol import Backend
from tokenloom.engine import scheduler
from tokenloom.engine.choice import Choice
from tokenloom.engine.pace import Pace
from tokenloom.engine.stats import Stats
from tokenloom.engine.step import Step
from tokenloom.engine.stream import Stream
from tokenloom.events import EngineError, OverloadedError, TokenloomError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    stream: Stream
    choices: list[Choice]  # those that have not finished
    held: dict[Choice, None] = field(default_factory=dict)  # those of them that are not with the scheduler


class Engine:
    def __init__(self, backend: Backend, planner: scheduler.Scheduler, pace: Pace, most_waiting: int = 4096) -> None:
        self.stats = Stats()
        self.failure: BaseException | None = None
        self.on_failure: Callable[[], object] = lambda: None
        self._backend = backend
        self._scheduler = planner
        self._most_waiting = most_waiting
        self._pace = pace
        self._requests: dict[_Request, None] = {}
        self._owners: dict[scheduler.Sequence, tuple[Choice, _Request]] = {}
        self._lock = threading.Lock()
        self._arrivals: list[_Request] = []
        self._stopping = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenloom-engine", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice]) -> Stream:
        stream = Stream(self._woken.set)
        with self._lock:
            if self._stopping:
                raise EngineError("the engine has stopped")
            if self.stats.waiting + sum(len(request.choices) for request in self._arrivals) >= self._most_waiting:
                raise OverloadedError(f"the queue is full: {self._most_waiting} sequences are waiting")
            self._arrivals.append(_Request(stream, list(choices), dict.fromkeys(choices)))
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
                self._tend()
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

    def _tend(self) -> None:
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

    def _start(self, request: _Request) -> None:
        try:
            for choice in [choice for choice in request.held if not choice.is_blocked]:
                choice.settle()
                if not choice.finished:
                    choice.guess(self._pace.worthwhile(len(self._owners) + 1))
                    del request.held[choice]
                    self._owners[choice.sequence] = choice, request
                    self._scheduler.add(choice.sequence)
        except Exception as error:
            self._fail(request, error)
        else:
            self._deliver(request)

    def _hold(self, choice: Choice, request: _Request) -> None:
        request.held[choice] = None
        if self._owners.pop(choice.sequence, None):
            self._scheduler.remove(choice.sequence)

    def _step(self) -> bool:
        started = time.perf_counter()
        plan = self._scheduler.schedule(self._pace.budget)
        if not plan.shares:
            return False
        self._count()
        owners = [self._owners[sequence] for sequence in plan.shares]
        step = Step(plan, [choice for choice, _ in owners])
        step.run(self._backend)
        self._pace.record(step.rows, step.backend_seconds)
        worthwhile = self._pace.worthwhile(len(owners))
        for choice, request in owners:
            if request in self._requests:
                try:
                    step.conclude(choice, self._scheduler)
                    if not choice.finished:
                        choice.guess(worthwhile)
                except Exception as error:
                    self._fail(request, error)
        for request in dict.fromkeys(request for _, request in owners):
            if request in self._requests:
                self._deliver(request)
        self.stats.backend_seconds += step.backend_seconds
        self.stats.step_seconds += time.perf_counter() - started
        return True

    def _deliver(self, request: _Request) -> None:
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

    def _fail(self, request: _Request, error: Exception) -> None:
        if not isinstance(error, TokenloomError) or error.__cause__ is not None:
            log.error("A request has failed", exc_info=error)
        self._end(request)
        reported = error if isinstance(error, TokenloomError) else EngineError(f"internal error: {error!r}")
        request.stream.put([], error=reported)

    def _end(self, request: _Request) -> None:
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
