"""Guesses how an answer goes on, from the logits of a draft model."""

from typing import NamedTuple

import numpy as np

from tokenloom.decoding.guide import Guide
from tokenloom.decoding.logits import Ids, Logits
from tokenloom.decoding.rules import TokenRules
from tokenloom.decoding.sampler import Sampler
from tokenloom.errors import TokenloomError


class Guess(NamedTuple):
    """One token that was drawn, and those that the grammar forces after it."""

    tokens: list[int]
    lead: float  # over the next best token, in logits; the larger, the likelier it is that the answer takes it too


class Lookahead:
    """It draws with the answer's own noise, penalties and grammar, and changes nothing that the answer depends on."""

    def __init__(self, sampler: Sampler, guide: Guide, rules: TokenRules, history: Ids, length: int, most: int) -> None:
        """The guide is a copy. `history` has the prompt and the answer up to `length`, and is scratch from there."""
        self.guesses: list[Guess] = []
        # The answer's last token is drawn but never fed to the model, so there is no use in drafting it.
        self.room = min(most, guide.remaining_tokens - 1)
        self._sampler = sampler
        self._guide = guide
        self._rules = rules
        self._history = history
        self._length = length

    def guess(self, row: Logits) -> None:
        """Takes the logits that follow the guesses so far, and may overwrite them. Call it while there is `room`."""
        try:
            token, lead = self._sampler.guess(self._fitted(row), self._history[: self._length], self._guide.mask())
            ends = token < 0 or token in self._rules.ends or token in self._rules.stops
            tokens = [] if ends or not self._guide.accept(token) else [token, *self._guide.take_forced()][: self.room]
        except TokenloomError:  # the answer may never come this way; if it does, it meets the error by itself
            tokens = []
        if not tokens:
            self.room = 0
            return
        self.guesses.append(Guess(tokens, lead))
        self._history[self._length : self._length + len(tokens)] = tokens
        self._length += len(tokens)
        self.room = min(self.room - len(tokens), self._guide.remaining_tokens - 1)

    def _fitted(self, row: Logits) -> Logits:
        """The sizes of one family often pad the same vocabulary to different lengths."""
        missing = self._rules.vocab_size - len(row)
        return np.pad(row, (0, missing), constant_values=-np.inf) if missing > 0 else row[: self._rules.vocab_size]
