"""One step: a plan goes through the backend, and its rows of logits go to their choices."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from tokenloom.backends.protocol import Backend, DrawingOutput, Span
from tokenloom.decoding.rows import Mask, Row
from tokenloom.engine.choice import Choice
from tokenloom.engine.pages import common_length
from tokenloom.engine.scheduler import Plan, Scheduler

_ROWS_AT_ONCE = 48  # bounds the memory of logits when a prompt is scored


@dataclass(slots=True)
class _Share:
    span: Span
    known: int  # the sequence's length as the step began; rows from here on are guesses
    error: Exception | None = None


class Step:
    def __init__(self, plan: Plan, choices: list[Choice]) -> None:
        self.rows = sum(plan.shares.values())
        self.backend_seconds = 0.0
        self._copies = plan.copies
        self._shares: dict[Choice, _Share] = {}
        for choice in choices:
            sequence = choice.sequence
            start, known = sequence.computed, len(sequence.tokens)
            stop = start + plan.shares[sequence]
            guesses = sequence.guesses[: max(stop - known, 0)]
            pages = [page.id for page in sequence.pages]
            span = Span(
                sequence.tokens[start:stop] + guesses, start, pages, max(stop - sequence.wanted_from, 0), choice.adapter
            )
            self._shares[choice] = _Share(span, known)
            choice.note_step(guesses)

    def run(self, backend: Backend) -> None:
        allowed = self._allowed()
        rows = [
            (choice, share, place)
            for choice, share in self._shares.items()
            for place in range(len(share.span.tokens) - share.span.wanted, len(share.span.tokens))
        ]
        started = time.perf_counter()
        for source, target in self._copies:
            backend.copy_page(source, target)
        output = backend.forward([share.span for share in self._shares.values()])
        self.backend_seconds = time.perf_counter() - started
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[first : first + _ROWS_AT_ONCE]
            started = time.perf_counter()
            draws = [
                choice.plain_draw(share.span.start + place) for choice, share, place in part if backend.traits.draws
            ]
            results: Iterable[int | Row]
            if draws and all(draws):
                results = cast(DrawingOutput, output).draw(first, list(filter(None, draws)))
            else:
                results = output.logits(first, first + len(part), allowed)
            self.backend_seconds += time.perf_counter() - started
            for result, (choice, share, place) in zip(results, part, strict=True):
                if _is_needed(choice, share, place):
                    try:
                        choice.take(result) if isinstance(result, int) else choice.read(result)
                    except Exception as error:
                        share.error = error

    def conclude(self, choice: Choice, scheduler: Scheduler) -> None:
        """Tells the scheduler how much of what was computed holds. Raises whatever the choice raised."""
        share, sequence = self._shares[choice], choice.sequence
        if share.error is not None:
            raise share.error
        start, fed = share.span.start, share.span.tokens
        if valid := common_length(fed, sequence.tokens[start : start + len(fed)]):
            scheduler.advance(sequence, start + valid)
        if choice.rewound:
            choice.rewound = False
            scheduler.restart(sequence)

    def _allowed(self) -> Mask | None:
        """The tokens whose logits any row needs, if every row has a mask."""
        masks = []
        for choice, share in self._shares.items():
            try:
                mask = choice.allowed() if share.span.wanted == 1 else None
            except Exception as error:
                share.error = error
                continue
            if mask is not None:
                masks.append(mask)
            elif share.span.wanted:
                return None
        return np.bitwise_or.reduce(masks) if masks else None


def _is_needed(choice: Choice, share: _Share, place: int) -> bool:
    """A row counts only if it is the next one wanted and every guess up to it has come true."""
    sequence, span = choice.sequence, share.span
    if share.error or choice.finished or choice.rewound or span.start + place != sequence.wanted_from:
        return False
    return sequence.tokens[share.known : span.start + place + 1] == span.tokens[share.known - span.start : place + 1]
