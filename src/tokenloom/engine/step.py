"""One step: a plan goes through the backend, and its rows of logits go to their choices."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from tokenloom.backends.protocol import Backend, SamplingOutput, Span
from tokenloom.decoding.logits import Logits, Mask
from tokenloom.engine.choice import Choice
from tokenloom.engine.pages import common_length
from tokenloom.engine.scheduler import Plan, Scheduler

_ROWS_AT_ONCE = 48  # bounds the memory of logits when a prompt is scored


@dataclass(slots=True)
class _ScheduledSpan:
    span: Span
    known: int  # the sequence's length as the step began; rows from here on are drafts
    error: Exception | None = None


class Step:
    def __init__(self, plan: Plan, choices: list[Choice]) -> None:
        self.rows = sum(plan.num_scheduled_tokens.values())
        self.backend_seconds = 0.0
        self._copies = plan.copies
        self._spans: dict[Choice, _ScheduledSpan] = {}
        for choice in choices:
            sequence = choice.sequence
            start, known = sequence.computed, len(sequence.tokens)
            stop = start + plan.num_scheduled_tokens[sequence]
            draft_tokens = sequence.draft_tokens[: max(stop - known, 0)]
            pages = [page.id for page in sequence.pages]
            span = Span(
                sequence.tokens[start:stop] + draft_tokens,
                start,
                pages,
                max(stop - sequence.wanted_from, 0),
                choice.lora_id,
            )
            self._spans[choice] = _ScheduledSpan(span, known)
            choice.note_step(draft_tokens)

    def run(self, backend: Backend) -> None:
        allowed = self._allowed()
        rows = [
            (choice, scheduled, place)
            for choice, scheduled in self._spans.items()
            for place in range(len(scheduled.span.tokens) - scheduled.span.wanted, len(scheduled.span.tokens))
        ]
        started = time.perf_counter()
        for source, target in self._copies:
            backend.copy_page(source, target)
        output = backend.forward([scheduled.span for scheduled in self._spans.values()])
        self.backend_seconds = time.perf_counter() - started
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[first : first + _ROWS_AT_ONCE]
            started = time.perf_counter()
            draws = [
                choice.device_sampling_params(scheduled.span.start + place)
                for choice, scheduled, place in part
                if backend.traits.samples_on_device
            ]
            results: Iterable[int | Logits]
            if draws and all(draws):
                results = cast(SamplingOutput, output).draw(first, list(filter(None, draws)))
            else:
                results = output.logits(first, first + len(part), allowed)
            self.backend_seconds += time.perf_counter() - started
            for result, (choice, scheduled, place) in zip(results, part, strict=True):
                if _is_needed(choice, scheduled, place):
                    try:
                        choice.take(result) if isinstance(result, int) else choice.read(result)
                    except Exception as error:
                        scheduled.error = error

    def conclude(self, choice: Choice, scheduler: Scheduler) -> None:
        """Tells the scheduler how much of what was computed holds. Raises whatever the choice raised."""
        scheduled, sequence = self._spans[choice], choice.sequence
        if scheduled.error is not None:
            raise scheduled.error
        start, fed = scheduled.span.start, scheduled.span.tokens
        if valid := common_length(fed, sequence.tokens[start : start + len(fed)]):
            scheduler.advance(sequence, start + valid)
        if choice.rewound:
            choice.rewound = False
            scheduler.restart(sequence)

    def _allowed(self) -> Mask | None:
        """The tokens whose logits any row needs, if every row has a mask."""
        masks = []
        for choice, scheduled in self._spans.items():
            try:
                mask = choice.allowed() if scheduled.span.wanted == 1 else None
            except Exception as error:
                scheduled.error = error
                continue
            if mask is not None:
                masks.append(mask)
            elif scheduled.span.wanted:
                return None
        return np.bitwise_or.reduce(masks) if masks else None


def _is_needed(choice: Choice, scheduled: _ScheduledSpan, place: int) -> bool:
    """A row counts only if it is the next one wanted and every draft up to it has come true."""
    sequence, span = choice.sequence, scheduled.span
    if scheduled.error or choice.finished or choice.rewound or span.start + place != sequence.wanted_from:
        return False
    return (
        sequence.tokens[scheduled.known : span.start + place + 1]
        == span.tokens[scheduled.known - span.start : place + 1]
    )
