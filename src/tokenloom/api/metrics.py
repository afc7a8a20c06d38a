"""Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.engine.stats import Stats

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
    """A server's metrics. `stats` gives each model's, and is called when they are asked for."""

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
