"""What the drafter needs of a model that drafts."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from tokenloom.backends.protocol import Span, StepOutput
from tokenloom.engine.sequence import ScheduledSequence


class DraftRows(NamedTuple):
    """The result of one pass through it."""

    sequences: list[ScheduledSequence]  # those that have a row in the output, in order
    output: StepOutput | None  # None if nothing has run
    num_rows: int  # that it has computed


class DraftSource(Protocol):
    """The sequences are the served model's. Only the engine's thread calls it, and an error fails the engine.

    In a step: perhaps `begin` and some calls of `extend`; `observe` if the served model runs; and always `settle`.
    """

    def num_missing(self, sequence: ScheduledSequence) -> int | None:
        """The rows that it has to compute before it can guess at this sequence's next token. None if it cannot."""

    def begin(self, rooms: Mapping[ScheduledSequence, int], token_budget: int) -> DraftRows:
        """The logits after each sequence's tokens, as far as it can catch up. `extend` stays within their rooms."""

    def extend(self, guesses: Mapping[ScheduledSequence, list[int]]) -> DraftRows:
        """The logits after these further tokens, for some of the sequences that had a row last time."""

    def observe(self, spans: Mapping[ScheduledSequence, Span], output: StepOutput) -> None:
        """Takes the served model's step, once its logits have been read."""

    def settle(self, running: Collection[ScheduledSequence]) -> None:
        """The sequences have the step's tokens now. It frees what it holds for any but these."""

    def close(self) -> None:
        """Frees its memory."""
