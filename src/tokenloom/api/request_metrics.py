"""What is measured of one request, and its line in the log."""

import json
import logging
import re
import secrets
import time

from tokenloom.api.errors import HttpError
from tokenloom.api.metrics import Metrics
from tokenloom.api.timings import Timings
from tokenloom.events import Finish, Progress, Prompt, Report, Usage

log = logging.getLogger("tokenloom.requests")

_CLIENT_HUNG_UP = 499
_PROGRESS_SECONDS = 10.0  # between two lines about a long prompt
_LONGEST_VALUE = 300
_PLAIN = re.compile(r"[\w.,:/@+%\[\]#$~-]+", re.ASCII)


def log_refusal(route: str, error: HttpError, key_label: str = "") -> None:
    """For a request that has reached no endpoint, and so has no `RequestMetrics`."""
    _log_facts({"route": route, "key": key_label, "status": error.status} | _error_facts(error))


def _log_facts(facts: dict[str, object]) -> None:
    """One line of name=value, without the empty ones. Some come from the client, so they are bounded and quoted."""
    kept = {
        name: value[:_LONGEST_VALUE] if isinstance(value, str) else value
        for name, value in facts.items()
        if value not in (None, "")
    }
    words = (f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(value)}" for name, value in kept.items())
    log.info("%s", " ".join(words), extra={"facts": kept})


def _error_facts(error: HttpError) -> dict[str, object]:
    return {"code": error.code, "param": error.param, "error": error.message}


class RequestMetrics:
    """It belongs to the event loop. `key_label` names the caller's key, and is empty if the server has none."""

    def __init__(self, metrics: Metrics, route: str, key_label: str) -> None:
        self.request_id = f"req_{secrets.token_hex(8)}"
        self.model = ""
        self.status = _CLIENT_HUNG_UP
        self.ignored = ""  # as in the header
        self.load_seconds = 0.0  # that it has waited for its model
        self.choices_per_prompt = 1
        self._metrics = metrics
        self._route = route
        self._key_label = key_label
        self._started = time.monotonic()
        self._progress_logged = self._started
        self._first: float | None = None
        self._latest = 0.0
        self._usages: dict[int, Usage] = {}  # of the choices that have finished
        self._retrieved_tokens = 0
        self._error: dict[str, object] = {}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def timings(self) -> Timings:
        return Timings.of(self._usages, self.choices_per_prompt)

    def see(self, events: list[Report]) -> None:
        now = time.monotonic()
        if isinstance(events[-1], Progress) and now - self._progress_logged > _PROGRESS_SECONDS:
            self._log_progress(events[-1])
        if all(isinstance(event, Prompt | Progress) for event in events):
            return
        if self._first is None:
            self._first = now - self._started
            self._metrics.first_token.labels(self.model).observe(self._first)
        else:
            self._metrics.gap.labels(self.model).observe(now - self._latest)
        self._latest = now
        for finish in (event for event in events if isinstance(event, Finish)):
            self._usages[finish.choice] = finish.usage
            self._metrics.finished.labels(self.model, finish.reason).inc()
            self._metrics.queue.labels(self.model).observe(finish.usage.queue_seconds)
            self._metrics.prompt.labels(self.model).observe(finish.usage.prompt_tokens)
            self._metrics.generated.labels(self.model).observe(finish.usage.completion_tokens)

    def see_retrieval(self, prompt_tokens: int) -> None:
        """In place of events, for a request to embed or rerank that has succeeded."""
        self._retrieved_tokens = prompt_tokens
        self._metrics.finished.labels(self.model, "stop").inc()
        self._metrics.prompt.labels(self.model).observe(prompt_tokens)

    def fail(self, error: HttpError) -> None:
        self.status = error.status
        self._error = _error_facts(error)

    def end(self, logs_success: bool) -> None:
        """A request that has failed is always logged."""
        seconds = self.seconds
        if self.status == 200 and (self._usages or self._retrieved_tokens):
            self._metrics.latency.labels(self.model).observe(seconds)
        if logs_success or self._error:
            timings = self.timings
            facts = {"id": self.request_id, "route": self._route, "status": self.status} | self._counts(timings)
            facts |= {"seconds": round(seconds, 3), "model": self.model, "key": self._key_label}
            _log_facts(facts | self._rates(timings, seconds) | {"ignored": self.ignored} | self._error)

    def _counts(self, timings: Timings) -> dict[str, object]:
        if not self._usages:
            return {"prompt_tokens": self._retrieved_tokens or None}
        return {
            "prompt_tokens": timings.cached_tokens + timings.prompt_tokens,
            "cached_tokens": timings.cached_tokens,
            "completion_tokens": timings.generated_tokens,
            "first_token_seconds": round(self._first or 0, 3),
        }

    def _rates(self, timings: Timings, seconds: float) -> dict[str, object]:
        retrieval_rate = self._retrieved_tokens / max(seconds - self.load_seconds, 1e-6)
        return {
            "load_seconds": round(self.load_seconds, 2) or None,
            "prompt_tokens_per_second": round(timings.prompt_rate or retrieval_rate, 1) or None,
            "tokens_per_second": round(timings.decode_rate, 1) or None,
        }

    def _log_progress(self, event: Progress) -> None:
        usage = event.usage
        if event.prompt_tokens_done is None or event.prompt_tokens_done == usage.prompt_tokens:
            return
        self._progress_logged = time.monotonic()
        rate = (event.prompt_tokens_done - usage.cached_tokens) / max(usage.prompt_seconds, 1e-6)
        progress = f"{event.prompt_tokens_done}/{usage.prompt_tokens}"
        facts: dict[str, object] = {"id": self.request_id, "route": self._route, "prompt_progress": progress}
        _log_facts(facts | {"model": self.model, "key": self._key_label, "prompt_tokens_per_second": round(rate, 1)})
