"""The engine's counts. Its thread writes them, and any other may read them."""

from dataclasses import asdict, dataclass

_GAUGES = ("running", "waiting", "paused_requests", "cache_usage")


@dataclass
class Stats:
    """Gauges first, then counters that only grow. Sequences are counted, not requests, unless it says so."""

    running: int = 0
    waiting: int = 0  # all that are unfinished and not running
    paused_requests: int = 0
    cache_usage: float = 0.0  # the share of pages that running sequences hold
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    forced_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    encoded_images: int = 0
    preemptions: int = 0
    cancellations: int = 0
    step_seconds: float = 0.0
    backend_seconds: float = 0.0  # the part of that spent inside the backend

    def counting_on_from(self, earlier: "Stats") -> "Stats":
        """These, with the counters of an engine that has stopped added to their own."""
        before = asdict(earlier) | dict.fromkeys(_GAUGES, 0)
        return Stats(**{name: value + before[name] for name, value in asdict(self).items()})
