"""What a wire protocol has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from tokenloom.api.bodies import dump
from tokenloom.api.errors import HttpError, openai_error
from tokenloom.engine.input_processor import Conversation, RawPrompt
from tokenloom.errors import RequestError
from tokenloom.events import Event
from tokenloom.options import Options

Json = dict[str, Any]


class ProtocolAdapter(ABC):
    """One request and its answer. The constructor reads the body; then every event passes through `take`.

    A streamed answer is the chunks that come out. An unstreamed one is `whole`, built from the same calls.
    """

    inputs: Sequence[Conversation | RawPrompt]
    options: Options
    streams: bool
    prompt_tokens = 0  # set before `opening`

    @abstractmethod
    def opening(self) -> Iterable[Json]: ...

    @abstractmethod
    def take(self, event: Event) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json | list[Json]: ...

    end_of_stream = b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> Iterable[Json]:
        """The chunks that end a stream which cannot go on."""
        return [openai_error(error)]

    def frame(self, chunk: Json) -> bytes:
        return b"data: " + dump(chunk) + b"\n\n"


class NamedEvents(ProtocolAdapter):
    """A protocol whose stream names each event, and has no closing line."""

    end_of_stream = b""

    def frame(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() + super().frame(chunk)


def refuse_unanswerable(options: Options, *names: str) -> None:
    """For the options whose results have no place in a protocol's answer."""
    for name in names:
        if getattr(options, name) != Options.model_fields[name].default:
            raise RequestError(f"{name} does not work on this route; use /v1/chat/completions", name)
