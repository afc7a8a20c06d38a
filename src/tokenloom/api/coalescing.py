"""Joins the small pieces of an answer that is not streamed, since a record for each token would dwarf its text."""

from collections.abc import Iterator
from dataclasses import replace

from tokenloom.events import CallPiece, Event, Finish, Piece, Prompt

_MOST_PIECES = 256


class Coalescer:
    """Each choice's events keep their order, and say the same. Those that have logprobs pass as they are."""

    def __init__(self) -> None:
        self._runs: dict[int, list[Piece]] = {}  # for each choice, pieces that continue each other

    def push(self, event: Event) -> Iterator[Event]:
        run = self._runs.get(event.choice)
        if run is not None and not _continues(run, event):
            yield _joined(self._runs.pop(event.choice))
        if isinstance(event, Prompt | Finish) or event.tokens:
            yield event
        else:
            self._runs.setdefault(event.choice, []).append(event)


def _continues(run: list[Piece], event: Event) -> bool:
    begins_a_call = isinstance(event, CallPiece) and event.name is not None
    return type(event) is type(run[0]) and not begins_a_call and not event.tokens and len(run) < _MOST_PIECES


def _joined(run: list[Piece]) -> Piece:
    first = run[0]
    text = "".join(piece.arguments if isinstance(piece, CallPiece) else piece.text for piece in run)
    if isinstance(first, CallPiece):
        return replace(first, arguments=text)
    return replace(first, text=text)
