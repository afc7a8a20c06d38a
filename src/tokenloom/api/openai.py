"""What OpenAI's chat and completions routes have in common."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence

import msgspec

from tokenloom import cancellation
from tokenloom.api.bodies import Json, frozen
from tokenloom.api.wire import ProtocolAdapter, server_sent_events
from tokenloom.events import Candidate, Event, Finish, Text, Token, Usage
from tokenloom.options import Body
from tokenloom.serving.model import Model

FRAMING = server_sent_events(end=b"data: [DONE]\n\n")
BOOKKEEPING = [
    "model",
    "user",
    "metadata",
    "service_tier",
    "store",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "request_id",
]


def token_text(data: bytes) -> str:
    """Part of a character is written as escapes, as OpenAI does, so that different tokens get different names."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_entries(tokens: Iterable[Token]) -> list[msgspec.Raw]:
    """Tokens that add no text have no entry, so the entries spell the output."""
    entries = []
    for token in tokens:
        if not token.hidden:
            entry = _logprob_entry(token)
            entry["top_logprobs"] = [_logprob_entry(other) for other in token.top]
            if token.forced:
                entry["forced"] = True
            entries.append(frozen(entry))
    return entries


def _logprob_entry(token: Token | Candidate) -> Json:
    return {"token": token_text(token.data), "logprob": token.logprob, "bytes": list(token.data), "id": token.id}


def prompt_logprobs(tokens: Sequence[Token], alternatives: int) -> list[msgspec.Raw | None]:
    """In vLLM's shape."""
    entries: list[msgspec.Raw | None] = [None]
    for token in tokens[1:]:
        cancellation.check()
        ranked: list[tuple[int, Token | Candidate]] = [(token.rank, token), *enumerate(token.top[:alternatives], 1)]
        entry = {
            str(each.id): {"logprob": each.logprob, "rank": rank, "decoded_token": token_text(each.data)}
            for rank, each in ranked
        }
        entries.append(frozen(entry))
    return entries


def total_usage(finishes: dict[int, Usage], n: int) -> Json:
    """A prompt is counted once, however many choices it has."""
    firsts = [usage for index, usage in finishes.items() if index % n == 0]
    prompt = sum(u.prompt_tokens for u in firsts)
    completion = sum(u.completion_tokens for u in finishes.values())
    details = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        "completion_tokens_details": {name: sum(getattr(u, name) for u in finishes.values()) for name in details},
    }


class ChoicesAdapter(ProtocolAdapter):
    """Each event becomes a part of one choice. A stream sends the parts; otherwise they are joined."""

    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, body: Body, model: Model) -> None:
        body.accept(BOOKKEEPING)
        self.streams = bool(body.optional("stream", bool))
        stream_options = body.inner("stream_options")
        stream_options.accept(["include_obfuscation"])
        self._include_usage = stream_options.optional("include_usage", bool)
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }
        self._usage: dict[int, Usage] = {}
        self._parts: dict[int, list[Json]] = {}
        self._extra: Json = {}  # top-level fields that have yet to be sent

    @abstractmethod
    def part(self, event: Event) -> Json | None:
        """A streamed choice for this event, without its index. None if the event has none."""

    @abstractmethod
    def join(self, parts: list[Json]) -> Json:
        """The unstreamed choice that has the same contents as these parts."""

    def opening(self) -> Iterable[Json]:
        return ()

    def take(self, event: Event) -> Iterable[Json]:
        if isinstance(event, Finish):
            self._usage[event.choice] = event.usage
        part = self.part(event)
        if part is None:
            return ()
        if self.streams:
            return [self._chunk([{"index": event.choice, **part}])]
        self._parts.setdefault(event.choice, []).append(part)
        return ()

    def empty_chunk(self, choice: int) -> Json:
        return self._chunk([{"index": choice, **(self.part(Text(choice, "")) or {})}])

    def closing(self) -> Iterable[Json]:
        return [self._chunk([]) | {"usage": total_usage(self._usage, self.options.n)}] if self._include_usage else ()

    def whole(self) -> Json:
        choices = [{"index": index, **self.join(parts)} for index, parts in sorted(self._parts.items())]
        usage = total_usage(self._usage, self.options.n)
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage, **self._extra}

    def _chunk(self, choices: list[Json]) -> Json:
        extra = self._extra
        self._extra = {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **extra}
