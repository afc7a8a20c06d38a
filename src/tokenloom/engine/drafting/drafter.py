"""Decides for which sequences a model drafts, how far, and when it is not worth its time."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tokenloom.backends.protocol import LOGIT_ROWS_AT_ONCE
from tokenloom.decoding.lookahead import Lookahead
from tokenloom.engine.choice import Choice, Phase
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.drafting.odds import DraftOdds
from tokenloom.engine.drafting.source import DraftRows, DraftSource
from tokenloom.engine.scheduler import StepPlan
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.token_generator import TokenGenerator

_USUAL_SAVING = 0.3  # of the time that a token takes
_USUAL_GUESSES = 4  # at the most
_PROBE_STEPS = 8
_STEPS_BETWEEN_PROBES = (32, 512)  # at first, and at the most


@dataclass(slots=True)
class _Draft:
    """One sequence's guesses in this step."""

    generator: TokenGenerator
    index: int  # of the first guess in the answer
    lookahead: Lookahead
    chance: float = 1.0  # that all of the guesses are right
    num_kept: int = 0  # guesses that are likely enough to be checked


class Drafter:
    """The served model checks every draft with its own draw, so nothing here can change an answer, only its speed.

    It aims at the most tokens in a second: it guesses on while a guess adds more to the tokens that a step is expected
    to give than to the step's time. Only the engine's thread uses it.
    """

    def __init__(self, source: DraftSource, cost_model: StepCostModel, own_costs: StepCostModel) -> None:
        self.source = source
        self.odds = DraftOdds()
        self.seconds = 0.0  # that this step's drafts have taken
        self._costs = cost_model  # of the served model
        self._own_costs = own_costs
        self._drafts: dict[ScheduledSequence, _Draft] = {}
        self._forgone: dict[ScheduledSequence, float] = {}  # seconds that drafts might have saved, had it caught up
        self._probes = _Probes()

    def propose(
        self, plan: StepPlan, choices: Mapping[ScheduledSequence, Choice]
    ) -> dict[ScheduledSequence, list[int]]:
        """Drafts within the plan's `draft_room`, in place of those that it has scheduled. Its copies have been made."""
        rows = len(plan.num_scheduled_tokens)
        step_seconds = self._costs.step_seconds(rows)
        if step_seconds is None:
            return {}
        rooms = {
            sequence: room
            for sequence, room in plan.draft_room.items()
            if room and self._wants_drafts(sequence, choices[sequence], rows, step_seconds / rows)
        }
        if not rooms:
            return {}
        if self._pays([1.0] * len(rooms), rows / step_seconds):
            self._probes.reset()
        elif self._probes.is_due():
            rooms = {next(iter(rooms)): 1}
        else:
            return {}
        for sequence, room in rooms.items():
            generator = choices[sequence].generator
            self._drafts[sequence] = _Draft(generator, len(generator.tokens), generator.lookahead(room))
        self._guess(rooms, rows, step_seconds)
        return {
            sequence: [token for guess in draft.lookahead.guesses[: draft.num_kept] for token in guess.tokens]
            for sequence, draft in self._drafts.items()
        }

    def settle(self, running: Collection[ScheduledSequence]) -> None:
        """Ends a step, even one in which nothing has run. The sequences have its tokens by now."""
        for draft in self._drafts.values():
            self._learn(draft)
        self._drafts = {}
        self.seconds = 0.0
        self._forgone = {sequence: seconds for sequence, seconds in self._forgone.items() if sequence in running}
        self.source.settle(running)

    def close(self) -> None:
        self._drafts = {}
        self._forgone = {}
        self.source.close()

    def _wants_drafts(self, sequence: ScheduledSequence, choice: Choice, rows: int, token_seconds: float) -> bool:
        generator = choice.generator
        if not choice.params.speculation or choice.phase is not Phase.DRAWING or generator.remaining_tokens < 2:
            return False
        if not generator.tokens or sequence.num_computed < choice.prompt_length:  # a first token is not kept waiting
            return False
        if sequence.draft_tokens:
            seconds = token_seconds + len(sequence.draft_tokens) * self._costs.draft_seconds
            if (1 + generator.expected_hits) / seconds >= self._usual_rate(rows, token_seconds):  # n-grams do as well
                return False
        missing = self.source.num_missing(sequence)
        if missing is None:
            return False
        # A long prompt takes the draft model a while to read, and the answer may be short. So it reads once waiting
        # has cost as much as reading would, which at worst doubles the cost.
        saving = _USUAL_SAVING * token_seconds
        forgone = self._forgone[sequence] = self._forgone.get(sequence, 0.0) + saving
        reading_seconds = missing * self._own_costs.row_seconds if self._own_costs.has_seen_full_step else 0.0
        return reading_seconds <= min(forgone + token_seconds, generator.remaining_tokens * saving)

    def _usual_rate(self, rows: int, token_seconds: float) -> float:
        """A sequence's tokens for each second that is spent on it, with the best number of average guesses."""
        guess_seconds = (self._own_costs.step_seconds(rows) or 0.0) / rows + self._costs.draft_seconds
        tokens = accumulate(self.odds.of_any**count for count in range(_USUAL_GUESSES + 1))
        return max(each / (token_seconds + count * guess_seconds) for count, each in enumerate(tokens))

    def _pays(self, chances: list[float], tokens_a_second: float) -> bool:
        """Whether one more guess pays, for sequences whose guesses so far are right with these chances."""
        count = len(chances)
        seconds = (self._own_costs.step_seconds(count) or 0.0) + count * self._costs.draft_seconds
        return sum(chances) * self.odds.of_any > seconds * tokens_a_second

    def _guess(self, rooms: Mapping[ScheduledSequence, int], rows: int, step_seconds: float) -> None:
        min_accept_prob = self._costs.min_accept_prob(rows)
        expected_tokens = float(rows)
        expected_seconds = step_seconds
        run = partial(self.source.begin, rooms, self._own_costs.token_budget)
        while guessed := self._read(run):
            expected_seconds += self._own_costs.step_seconds(len(guessed)) or 0.0
            going_on = {}
            for sequence, draft in guessed.items():
                self._forgone.pop(sequence, None)
                guess = draft.lookahead.guesses[-1]
                draft.chance *= self.odds.of(guess.lead)
                if draft.chance < min_accept_prob:
                    continue
                draft.num_kept += 1
                expected_tokens += draft.chance
                expected_seconds += self._costs.draft_seconds
                if draft.lookahead.room > 0:
                    going_on[sequence] = guess.tokens
            chances = [guessed[sequence].chance for sequence in going_on]
            if not going_on or not self._pays(chances, expected_tokens / expected_seconds):
                return
            run = partial(self.source.extend, going_on)

    def _read(self, run: Callable[[], DraftRows]) -> dict[ScheduledSequence, _Draft]:
        """Runs one pass of the model, and returns the drafts that it has added a guess to."""
        started = time.perf_counter()
        sequences, output, num_rows = run()
        if output is None:
            return {}
        guessed = {}
        for first in range(0, len(sequences), LOGIT_ROWS_AT_ONCE):
            group = sequences[first : first + LOGIT_ROWS_AT_ONCE]
            for sequence, row in zip(group, output.logits(first, first + len(group)), strict=True):
                draft = self._drafts[sequence]
                before = len(draft.lookahead.guesses)
                draft.lookahead.guess(row)
                if len(draft.lookahead.guesses) > before:
                    guessed[sequence] = draft
        seconds = time.perf_counter() - started
        self._own_costs.record(num_rows, seconds)
        self.seconds += seconds
        return guessed

    def _learn(self, draft: _Draft) -> None:
        """From every guess whose place the answer has reached, even one that was not checked."""
        answer = draft.generator.tokens
        index = draft.index
        for tokens, lead in draft.lookahead.guesses:
            if index >= len(answer):
                return
            was_right = answer[index].id == tokens[0]
            self.odds.record(lead, was_right)
            if not was_right:
                return
            index += len(tokens)


class _Probes:
    """While drafts do not pay, nothing would show that they have come to. So a few are tried, ever more rarely."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._interval = _STEPS_BETWEEN_PROBES[0]
        self._steps = 0

    def is_due(self) -> bool:
        """Call it once for each step in which drafts do not pay."""
        self._steps += 1
        if self._steps > self._interval + _PROBE_STEPS:
            self._interval = min(2 * self._interval, _STEPS_BETWEEN_PROBES[1])
            self._steps = 0
        return self._steps > self._interval
