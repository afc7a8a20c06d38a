"""What a generation emits. Every route, streamed or not, is built from these events."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls"]


class Candidate(NamedTuple):
    """A token that could have come at some position."""

    id: int
    data: bytes
    logprob: float


@dataclass(slots=True)
class Token:
    """A token of a prompt or an answer, with its logprobs."""

    id: int
    data: bytes
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[Candidate, ...] = ()
    forced: bool = False  # written by a constraint, not drawn
    hidden: bool = False  # adds nothing to the text: an end token, or another control token
    offset: int = 0  # characters before it, in the prompt or the answer
    rank: int = 0  # its place among all tokens, from 1; only under `prompt_logprobs`


@dataclass(frozen=True, slots=True)
class Usage:
    """What one choice used."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    queue_seconds: float = 0.0  # from the request's arrival to the choice's first step
    prompt_seconds: float = field(default=0.0, compare=False)  # from then to its first token
    decode_seconds: float = field(default=0.0, compare=False)  # from then to its last


@dataclass(slots=True)
class Prompt:
    """A choice's first event, when the prompt was to be echoed or scored."""

    choice: int
    text: str
    tokens: tuple[Token, ...] = ()


@dataclass(slots=True)
class Text:
    """A piece of the answer. `tokens` is empty unless logprobs were asked for."""

    choice: int
    text: str
    tokens: tuple[Token, ...] = ()


@dataclass(slots=True)
class Reasoning:
    """A piece of the thinking that comes before the answer."""

    choice: int
    text: str
    tokens: tuple[Token, ...] = ()


@dataclass(slots=True)
class CallPiece:
    """A piece of a tool call. Calls are numbered from 0 and never interleave; only a first piece has the name."""

    choice: int
    index: int
    name: str | None
    arguments: str
    tokens: tuple[Token, ...] = ()
    id: str | None = None  # in a first piece, if the model has to see its own id again


@dataclass(slots=True)
class Finish:
    """A choice's last event. `stop` is the stop string or stop token that ended it, if one did."""

    choice: int
    reason: FinishReason
    usage: Usage
    stop: str | int | None = None
    tokens: tuple[Token, ...] = ()


@dataclass(slots=True)
class Progress:
    """How far a choice has come in a step. It is no part of the answer, and comes only if the request asks for it."""

    choice: int
    usage: Usage  # so far
    prompt_tokens_done: int | None  # None if the step had nothing of the prompt


Piece = Text | Reasoning | CallPiece
Event = Prompt | Piece | Finish
Report = Event | Progress  # all that a request's stream may hold
