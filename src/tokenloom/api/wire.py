"""A wire protocol as one record, from which the app, the gateway and the OpenAPI document are all made."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from starlette.responses import Response

from tokenloom.api.bodies import Json, dump, json_response
from tokenloom.api.errors import HttpError, openai_error
from tokenloom.api.service import Call
from tokenloom.errors import RequestError
from tokenloom.events import Event
from tokenloom.options import Body, Options
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.model import Model


class ProtocolAdapter(ABC):
    """One generating request and its answer. The constructor reads the body; then every event passes through `take`.

    A streamed answer is the chunks that come out. An unstreamed one is `whole`, built from the same calls. They come
    one at a time, but from any thread: the constructor's and the large ones' are not the event loop.
    """

    inputs: Sequence[Conversation | RawPrompt]
    options: Options
    streams: bool
    prompt_tokens = 0  # set before `opening`
    has_own_timings = False  # otherwise its last chunk, or its whole answer, is given `timings`

    @abstractmethod
    def opening(self) -> Iterable[Json]:
        """The chunks that come before any event."""

    @abstractmethod
    def take(self, event: Event) -> Iterable[Json]:
        """The chunks for an event. It does its work whether or not they are read."""

    @abstractmethod
    def closing(self) -> Iterable[Json]:
        """The chunks that come after the last event."""

    @abstractmethod
    def whole(self) -> Json | list[Json]:
        """The unstreamed answer, after the last event."""

    def keep_alive(self) -> Json | None:
        """A chunk that says nothing new, for clients that do not count the framing's own keep-alive."""
        return None

    @abstractmethod
    def empty_chunk(self, choice: int) -> Json:
        """A chunk that adds nothing to the answer, to carry the progress of this choice's prompt."""

    def failure(self, error: HttpError) -> Json | None:
        """The chunk that ends a stream which cannot go on, if it says more than the protocol's `error_chunk`."""
        return None


AdapterFactory = Callable[[Body, Model, Call], ProtocolAdapter]


@dataclass(frozen=True)
class Framing:
    """How a stream's chunks become bytes."""

    content_type: str
    frame: Callable[[Json, int], bytes]  # from a chunk and its number
    separator: bytes  # each chunk ends with it, and has it nowhere else
    keep_alive: bytes  # sent while there is nothing else
    end: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """One operation, under one or more paths. It has an `adapter` if it generates, and otherwise a `handler`."""

    paths: tuple[str, ...]
    summary: str
    method: str = "POST"
    request_schema: Json | None = None  # for a POST; a generating one also takes every option
    adapter: AdapterFactory | None = None
    shortcut: Callable[[Call, Body], Awaitable[Json | None]] | None = None  # may answer in the adapter's place
    handler: Callable[[Call], Awaitable[Json | list[Json] | Response | AsyncIterator[Json]]] | None = None
    content_type: str = "application/json"
    is_public: bool = False  # it needs no key, and answers while the first model loads
    is_logged: bool = False  # even when it succeeds, as an adapter's requests are


def json_line(chunk: Json, number: int) -> bytes:
    """A line of JSON."""
    data = dump(chunk)
    if not data.isascii():  # some clients split a stream at any character that Python's splitlines does
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"


def data_event(chunk: Json, number: int) -> bytes:
    """A server-sent event with no name."""
    return b"data: " + json_line(chunk, number) + b"\n"


def named_event(chunk: Json, number: int) -> bytes:
    """A server-sent event that is named after the chunk's type."""
    return f"event: {chunk['type']}\n".encode() + data_event(chunk, number)


def server_sent_events(frame: Callable[[Json, int], bytes] = data_event, end: bytes = b"") -> Framing:
    return Framing("text/event-stream; charset=utf-8", frame, b"\n\n", b": keep-alive\n\n", end)


@dataclass(frozen=True, kw_only=True)
class WireProtocol:
    """Endpoints that share a framing and a shape of errors. `protocols.py` lists them all."""

    name: str
    endpoints: tuple[Endpoint, ...]
    framing: Framing = field(default_factory=server_sent_events)
    error_body: Callable[[HttpError], Json] = openai_error
    error_chunk: Callable[[HttpError], Json] = openai_error  # for a stream that has begun
    error_schema: Json | None = None  # of `error_body`, unless that has an object with a message and a type
    path_prefix: str | None = None  # unknown paths that begin with it get its errors too

    def error_response(self, error: HttpError) -> Response:
        return json_response(self.error_body(error), error.status, error.headers)


def refuse_unanswerable(options: Options, *names: str) -> None:
    """For the options whose results have no place in a protocol's answer."""
    for name in names:
        if getattr(options, name) != Options.model_fields[name].default:
            raise RequestError(f"{name} does not work on this route; use /v1/chat/completions", name)
