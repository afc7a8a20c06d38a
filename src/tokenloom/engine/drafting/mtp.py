"""The served model's own head for multi-token prediction (MTP), as the source of drafts."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.protocol import MtpBackend, Span, StepOutput
from tokenloom.engine.drafting.source import DraftRows
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.spans import continued, span_of


class _HiddenRows(NamedTuple):
    """A sequence's last hidden states, one of which is going to be that before its next span."""

    start: int
    rows: NDArray[np.float32]


class MtpHead:
    """See `DraftSource`. The head is one more layer. Its input is a token and the hidden state of the position before.

    Its keys and values lie in the served model's pages, so they are cached, shared and stored with them. It has to
    follow every step for that, whether or not it drafts, which costs two small products.
    """

    def __init__(self, backend: MtpBackend) -> None:
        self._backend = backend
        self._latest: dict[ScheduledSequence, _HiddenRows] = {}
        self._guessing: dict[ScheduledSequence, tuple[Span, NDArray[np.float32]]] = {}  # the last span, and its result

    def num_missing(self, sequence: ScheduledSequence) -> int | None:
        """After forced tokens, there is no hidden state to go on from until the served model has read them."""
        is_ready = sequence.num_uncomputed == 1 and self._before(sequence, sequence.num_computed) is not None
        return 0 if is_ready else None

    def begin(self, rooms: Mapping[ScheduledSequence, int], token_budget: int) -> DraftRows:
        inputs = {}
        for sequence in rooms:
            start = sequence.num_computed
            if (before := self._before(sequence, start)) is not None:
                inputs[sequence] = span_of(sequence.table, sequence.tokens.slice(start, start + 1), start, 1), before
        return self._forward(inputs)

    def extend(self, guesses: Mapping[ScheduledSequence, list[int]]) -> DraftRows:
        """The head's own output stands in for the hidden state."""
        inputs = {}
        for sequence, tokens in guesses.items():
            span, hidden = self._guessing[sequence]
            if len(tokens) == 1:
                inputs[sequence] = continued(span, tokens), hidden
        return self._forward(inputs)

    def observe(self, spans: Mapping[ScheduledSequence, Span], output: StepOutput) -> None:
        hidden = output.hidden_states()
        previous = np.roll(hidden, 1, axis=0)
        first = 0
        for sequence, span in spans.items():
            # A hit in the prefix cache brings no hidden state. One poor key among many does the guesses little harm.
            before = self._before(sequence, span.start)
            previous[first] = 0 if before is None else before
            first += len(span.tokens)
            count = max(span.wanted, 1)
            self._latest[sequence] = _HiddenRows(
                span.start + len(span.tokens) - count, hidden[first - count : first].copy()
            )
        # Of an image it learns through the hidden states, and it counts positions as if all were text.
        plain = [span._replace(wanted=0, rope_positions=(), blocks=(), images=()) for span in spans.values()]
        self._backend.forward_mtp(plain, previous)

    def settle(self, running: Collection[ScheduledSequence]) -> None:
        self._guessing = {}
        self._latest = {sequence: rows for sequence, rows in self._latest.items() if sequence in running}

    def close(self) -> None:
        self.settle(())

    def _before(self, sequence: ScheduledSequence, position: int) -> NDArray[np.float32] | None:
        latest = self._latest.get(sequence)
        if latest is None or not 0 < position - latest.start <= len(latest.rows):
            return None
        row: NDArray[np.float32] = latest.rows[position - 1 - latest.start]
        return row

    def _forward(self, inputs: Mapping[ScheduledSequence, tuple[Span, NDArray[np.float32]]]) -> DraftRows:
        if not inputs:
            return DraftRows([], None, 0)
        spans = [span for span, _ in inputs.values()]
        output = self._backend.forward_mtp(spans, np.stack([hidden for _, hidden in inputs.values()]))
        self._guessing = dict(zip(inputs, zip(spans, output.hidden_states(), strict=True), strict=True))
        return DraftRows(list(inputs), output, len(inputs))
