"""One step: a plan goes through the backend, and its rows of logits go to their choices."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tokenloom.backends.protocol import LOGIT_ROWS_AT_ONCE, Backend, Span, StepOutput
from tokenloom.decoding.logits import Mask
from tokenloom.engine.choice import Choice, Phase
from tokenloom.engine.drafting.drafter import Drafter
from tokenloom.engine.image_queue import ImageQueue
from tokenloom.engine.scheduler import StepPlan
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.spans import span_of, with_images
from tokenloom.engine.stats import Stats
from tokenloom.engine.watchdog import Watchdog


@dataclass(slots=True)
class ChoiceStep:
    """One choice's part in a step."""

    choice: Choice
    sequence: ScheduledSequence
    span: Span
    fed: list[int]  # the span's tokens, as the sequence has them
    error: Exception | None = None  # what the choice raised; it gets no rows after that
    has_diverged: bool = False  # its answer has left the tokens that were fed, so their later rows are void

    @property
    def wanted_positions(self) -> range:
        end = self.span.start + len(self.span.tokens)
        return range(end - self.span.wanted, end)

    def needs(self, position: int) -> bool:
        """Whether the choice wants this row. Ask for each of `wanted_positions` in order."""
        choice = self.choice
        fed = self.span.tokens[position - self.span.start]
        if position >= choice.prompt_length and not choice.has_token(position, fed):
            self.has_diverged = True
        if self.has_diverged or self.error is not None or choice.phase is Phase.FINISHED:
            return False
        return position == choice.wanted_position


class Step:
    """Runs on the engine's thread. What a choice raises is kept in its part, and only the backend's errors escape."""

    def __init__(
        self, backend: Backend, drafter: Drafter | None, images: ImageQueue | None, watchdog: Watchdog, stats: Stats
    ) -> None:
        self.parts: list[ChoiceStep] = []
        self.backend_seconds = 0.0
        self._backend = backend
        self._images = images
        self._drafter = drafter
        self._watchdog = watchdog
        self._stats = stats

    def run(self, plan: StepPlan, choices: Mapping[ScheduledSequence, Choice]) -> None:
        """The plan's copies have been made."""
        self._watchdog.expect_backend()
        model_drafts = self._drafter.propose(plan, choices) if self._drafter else {}
        self._watchdog.expect_python()

        on_host: list[ChoiceStep] = []
        on_device: list[ChoiceStep] = []
        for sequence, count in plan.num_scheduled_tokens.items():
            part = self._begin(choices[sequence], sequence, count, model_drafts.get(sequence))
            self.parts.append(part)
            if part.error is None:
                (on_device if self._samples_on_device(part.choice) else on_host).append(part)
        allowed = None if _rows_of(on_device) else self._allowed(on_host)
        spans = {part.sequence: part.span for part in on_host + on_device}
        if not spans:
            return
        with self._in_backend():
            output = self._backend.forward(list(spans.values()))
        host_rows = _rows_of(on_host)
        self._read_logits(output, host_rows, allowed)
        self._sample(output, len(host_rows), _rows_of(on_device))
        if self._drafter:
            with self._in_backend():
                self._drafter.source.observe(spans, output)

    def _begin(
        self, choice: Choice, sequence: ScheduledSequence, count: int, model_drafts: list[int] | None
    ) -> ChoiceStep:
        start = sequence.num_computed
        known = sequence.tokens.slice(start, start + count)
        drafts = model_drafts or sequence.draft_tokens[: count - len(known)]
        wanted = max(start + len(known) + len(drafts) - sequence.wanted_from, 0)
        fed = known + drafts
        span = span_of(sequence.table, fed, start, wanted, choice.params.lora_id)
        if sequence.images and self._images:
            span = with_images(span, sequence.images, self._images.rows_for(sequence, start, start + len(fed)))
        part = ChoiceStep(choice, sequence, span, fed)
        try:
            self._backend.traits.check(part.span)
            choice.begin_step(sequence.num_cached, drafts, bool(model_drafts), self._stats)
        except Exception as error:
            part.error = error
        return part

    def _samples_on_device(self, choice: Choice) -> bool:
        """It depends on the request alone, since a GPU's sampler may round otherwise than ours."""
        if not self._backend.traits.samples_on_device or choice.params.needs_logits:
            return False
        return choice.phase is Phase.DRAWING

    def _allowed(self, parts: list[ChoiceStep]) -> Mask | None:
        """The tokens whose logits any row needs, if every row has a mask."""
        masks = []
        for part in parts:
            if part.span.wanted == 0:
                continue
            self._watchdog.expect_python()
            try:
                mask = part.choice.allowed() if part.span.wanted == 1 else None
            except Exception as error:
                part.error = error
                continue
            if mask is None:
                return None
            masks.append(mask)
        return np.bitwise_or.reduce(masks) if masks else None

    def _read_logits(self, output: StepOutput, rows: list[tuple[ChoiceStep, int]], allowed: Mask | None) -> None:
        for first in range(0, len(rows), LOGIT_ROWS_AT_ONCE):
            group = rows[first : first + LOGIT_ROWS_AT_ONCE]
            with self._in_backend():
                logits = output.logits(first, first + len(group), allowed)
            for row, (part, position) in zip(logits, group, strict=True):
                if part.needs(position):
                    self._watchdog.expect_python()
                    try:
                        part.choice.read(row)
                    except Exception as error:
                        part.error = error

    def _sample(self, output: StepOutput, first: int, rows: list[tuple[ChoiceStep, int]]) -> None:
        if not rows:
            return
        settings = [
            part.choice.generator.device_sampling(position + 1 - part.choice.prompt_length) for part, position in rows
        ]
        with self._in_backend():
            tokens = output.sample(first, settings)
        for token, (part, position) in zip(tokens, rows, strict=True):
            if part.needs(position):
                try:
                    part.choice.take(token)
                except Exception as error:
                    part.error = error

    @contextmanager
    def _in_backend(self) -> Iterator[None]:
        self._watchdog.expect_backend()
        started = time.perf_counter()
        yield
        self.backend_seconds += time.perf_counter() - started
        self._watchdog.expect_python()


def _rows_of(parts: list[ChoiceStep]) -> list[tuple[ChoiceStep, int]]:
    return [(part, position) for part in parts for position in part.wanted_positions]
