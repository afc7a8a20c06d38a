"""How fast a request goes, in llama-server's fields, which every protocol carries."""

from collections.abc import Collection
from dataclasses import dataclass

from tokenloom.api.bodies import Json
from tokenloom.events import Progress, Usage
from tokenloom.options import Body


@dataclass(frozen=True)
class LiveReports:
    """What a stream says of its speed before its end."""

    prompt_progress: bool
    timings_per_token: bool


def read_live_reports(body: Body, streams: bool) -> LiveReports:
    """An answer that is not streamed has no place for them, so there they are named as ignored."""
    wanted = {name: bool(body.optional(name, bool)) for name in ("return_progress", "timings_per_token")}
    for name, is_wanted in wanted.items():
        if is_wanted and not streams:
            body.drop(name)
    return LiveReports(streams and wanted["return_progress"], streams and wanted["timings_per_token"])


@dataclass(frozen=True)
class Timings:
    """Of one choice, or of all of a request's choices together."""

    cached_tokens: int
    prompt_tokens: int  # that had to be computed
    prompt_seconds: float
    generated_tokens: int
    decoded_tokens: int  # a choice's first token comes with its prompt, and so is not among these
    decode_seconds: float

    @classmethod
    def of(cls, usages: dict[int, Usage], n: int = 1) -> "Timings":
        """From each choice's usage. A prompt is counted once, and choices that run side by side share their time."""
        firsts = [usage for index, usage in usages.items() if index % n == 0]
        everyone = usages.values()
        return cls(
            cached_tokens=sum(usage.cached_tokens for usage in firsts),
            prompt_tokens=sum(usage.prompt_tokens - usage.cached_tokens for usage in firsts),
            prompt_seconds=_covered([(usage.queue_seconds, usage.prompt_seconds) for usage in firsts]),
            generated_tokens=sum(usage.completion_tokens for usage in everyone),
            decoded_tokens=sum(usage.completion_tokens - 1 for usage in everyone if usage.completion_tokens),
            decode_seconds=_covered([(u.queue_seconds + u.prompt_seconds, u.decode_seconds) for u in everyone]),
        )

    @property
    def prompt_rate(self) -> float:
        return _ratio(self.prompt_tokens, self.prompt_seconds)

    @property
    def decode_rate(self) -> float:
        return _ratio(self.decoded_tokens, self.decode_seconds)

    def as_json(self) -> Json:
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": self.prompt_tokens,
            "prompt_ms": round(1000 * self.prompt_seconds, 3),
            "prompt_per_token_ms": round(_ratio(1000, self.prompt_rate), 3),
            "prompt_per_second": round(self.prompt_rate, 3),
            "predicted_n": self.generated_tokens,
            "predicted_ms": round(1000 * self.decode_seconds, 3),
            "predicted_per_token_ms": round(_ratio(1000, self.decode_rate), 3),
            "predicted_per_second": round(self.decode_rate, 3),
        }


def prompt_progress(event: Progress) -> Json:
    """`processed` includes the tokens that came from the cache."""
    usage = event.usage
    return {
        "total": usage.prompt_tokens,
        "cache": usage.cached_tokens,
        "processed": event.prompt_tokens_done,
        "time_ms": round(1000 * usage.prompt_seconds),
    }


def _covered(intervals: Collection[tuple[float, float]]) -> float:
    """The time during which at least one of them lasts. Each has its start and its length."""
    total = 0.0
    reached = 0.0
    for start, length in sorted(intervals):
        total += max(start + length - max(start, reached), 0.0)
        reached = max(reached, start + length)
    return total


def _ratio(amount: float, divisor: float) -> float:
    return amount / divisor if divisor > 0 else 0.0
