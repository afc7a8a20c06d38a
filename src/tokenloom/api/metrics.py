"""Prometheus metrics, under vLLM's names where it has them, and the log line of each request."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.engine.stats import Stats
from tokenloom.events import Event, Finish, Prompt

log = logging.getLogger("tokenloom.requests")

_GAUGES = {
    "num_requests_running": ("running", "Sequences that are running."),
    "num_requests_waiting": ("waiting", "Sequences that are waiting."),
    "kv_cache_usage_perc": ("cache_usage", "The share of the KV cache that running sequences hold, from 0 to 1."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in the prefix cache."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens proposed."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafts that were right."),
    "forced_tokens": ("forced_tokens", "Tokens that a constraint wrote."),
    "encoded_images": ("encoded_images", "Images that went through the vision tower, and so were in no cache."),
    "num_preemptions": ("preemptions", "Times that a sequence gave up its place."),
    "request_cancellations": ("cancellations", "Requests whose client hung up."),
    "engine_step_seconds": ("step_seconds", "Time spent in steps."),
    "engine_backend_seconds": ("backend_seconds", "The part of that time spent in the backend."),
}
_SECONDS = [factor * 10.0**power for power in range(-3, 3) for factor in (1, 2.5, 5)]
_TOKENS = [factor * 10**power for power in range(6) for factor in (1, 2, 5)]
_CLIENT_HUNG_UP = 499


class _EngineCollector(Collector):
    def __init__(self, prefix: str, stats: Callable[[], Mapping[str, Stats]]) -> None:
        self._prefix = prefix
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (attribute, description) in table.items():
                metric = family(f"{self._prefix}:{name}", description, labels=["model_name"])
                for model, stats in self._stats().items():
                    metric.add_metric([model], getattr(stats, attribute))
                yield metric


class Metrics:
    """A server's metrics. `stats` gives each loaded model's, and is called when they are asked for."""

    def __init__(self, prefix: str, stats: Callable[[], Mapping[str, Stats]]) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_EngineCollector(prefix, stats))

        def histogram(name: str, description: str, buckets: Iterable[float] = _SECONDS) -> Histogram:
            return Histogram(f"{prefix}:{name}", description, ["model_name"], registry=registry, buckets=list(buckets))

        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.gap = histogram("inter_token_latency_seconds", "Between one output of a request and its next.")
        self.latency = histogram("e2e_request_latency_seconds", "From a request's arrival to its end.")
        self.queue = histogram("request_queue_time_seconds", "Time that a choice waited before it first ran.")
        self.prompt = histogram("request_prompt_tokens", "Tokens in a choice's prompt.", _TOKENS)
        self.generated = histogram("request_generation_tokens", "Tokens in a choice's answer.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        self.finished = Counter(f"{prefix}:request_success", "Choices that finished.", labels, registry=registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class RequestMetrics:
    """Measures one request. Nothing that the client wrote reaches the log."""

    def __init__(self, metrics: Metrics, route: str) -> None:
        self.request_id = f"req_{secrets.token_hex(8)}"
        self.model = ""
        self.status = _CLIENT_HUNG_UP
        self._metrics = metrics
        self._route = route
        self._started = time.monotonic()
        self._first: float | None = None
        self._latest = 0.0
        self._finishes: list[Finish] = []
        self._retrieved_tokens = 0

    def see(self, events: list[Event]) -> None:
        if all(isinstance(event, Prompt) for event in events):
            return
        now = time.monotonic()
        if self._first is None:
            self._first = now - self._started
            self._metrics.first_token.labels(self.model).observe(self._first)
        else:
            self._metrics.gap.labels(self.model).observe(now - self._latest)
        self._latest = now
        for finish in (event for event in events if isinstance(event, Finish)):
            self._finishes.append(finish)
            self._metrics.finished.labels(self.model, finish.reason).inc()
            self._metrics.queue.labels(self.model).observe(finish.usage.queue_seconds)
            self._metrics.prompt.labels(self.model).observe(finish.usage.prompt_tokens)
            self._metrics.generated.labels(self.model).observe(finish.usage.completion_tokens)

    def see_retrieval(self, prompt_tokens: int) -> None:
        """In place of events, for a request to embed or rerank that has succeeded."""
        self.status = 200
        self._retrieved_tokens = prompt_tokens
        self._metrics.finished.labels(self.model, "stop").inc()
        self._metrics.prompt.labels(self.model).observe(prompt_tokens)

    def end(self) -> None:
        seconds = time.monotonic() - self._started
        if self.status == 200:
            self._metrics.latency.labels(self.model).observe(seconds)
        facts: dict[str, object] = {"id": self.request_id, "route": self._route, "status": self.status}
        if self._finishes:
            first = self._finishes[0].usage
            facts |= {"prompt_tokens": first.prompt_tokens, "cached_tokens": first.cached_tokens}
            facts["completion_tokens"] = sum(finish.usage.completion_tokens for finish in self._finishes)
            facts["first_token_seconds"] = round(self._first or 0, 3)
        elif self._retrieved_tokens:
            facts["prompt_tokens"] = self._retrieved_tokens
        facts["seconds"] = round(seconds, 3)
        log.info(" ".join(f"{name}={value}" for name, value in facts.items()), extra={"facts": facts})
