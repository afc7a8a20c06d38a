"""Drafts of the next tokens, from where the latest ones came before: in a prediction, the prompt or the answer."""

from collections.abc import Sequence

_LONGEST_MATCH = 12
_MOST_DRAFT_TOKENS = 32
_SEPARATOR = chr(0x10FFFF)
# How often a draft is right, before this answer has shown better. Index 0 is for going on past a changed
# token; the others are by the length of the match.
_PRIOR = (0.4, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.92)
_LEARNING_RATE = 0.1
_RUN_WORTH_RESUMING = 4


class NgramProposer:
    """It learns from every drawn token whether it would have been right, so not drafting costs no knowledge."""

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._prediction_length = len(prediction)
        # A character for each token, since a string is searched far faster than an array.
        self._text = "".join(map(chr, prediction)) + _SEPARATOR + "".join(map(chr, prompt))
        self._odds = list(_PRIOR)
        self._next = 0 if prediction else -1  # where the expected token is, or -1
        self._match = _LONGEST_MATCH if prediction else 0
        self._left_at = 0  # where the last long run broke off
        self._unchecked: list[int] = []
        self._from_prediction = False
        self.predicted = self.predicted_rightly = 0  # drafts that came from the prediction

    def expected_hits(self, count: int) -> float:
        """How many of its next so many drafts are likely to be accepted."""
        match = self._match
        chance = 1.0
        total = 0.0
        for _ in range(count):
            chance *= self._odds[match]
            total += chance
            match = _grown(match)
        return total

    def submit(self, draft_tokens: list[int], is_own: bool) -> None:
        """Notes the drafts that a step is going to check, which may be a model's instead of its own."""
        self._unchecked = draft_tokens[::-1]
        self._from_prediction = is_own and 0 <= self._next < self._prediction_length
        if self._from_prediction:
            self.predicted += len(draft_tokens)

    def observe(self, token: int, drawn: bool) -> bool:
        """Takes the answer's next token. Returns whether it was a submitted draft."""
        accepted = bool(self._unchecked) and self._unchecked.pop() == token
        if not accepted:
            self._unchecked = []
        elif self._from_prediction:
            self.predicted_rightly += 1
        self._follow(token, drawn)
        return accepted

    def rewind(self, length: int) -> None:
        """Cuts the prompt and answer back to so many tokens."""
        self._text = self._text[: self._prediction_length + 1 + length]
        self._next = -1
        self._match = 0
        self._left_at = 0

    def _follow(self, token: int, drawn: bool) -> None:
        self._text += chr(token)
        right = self._next >= 0 and self._text[self._next] == chr(token)
        if drawn and self._next >= 0:
            self._odds[self._match] += _LEARNING_RATE * (right - self._odds[self._match])
        if right and self._match != 1:
            self._next += 1
            self._match = _grown(self._match)
            return
        was_in_a_run = self._match >= _RUN_WORTH_RESUMING
        if was_in_a_run:
            self._left_at = self._next
        self._search()
        if was_in_a_run and self._match < 3 and abs(self._next - self._left_at) > _RUN_WORTH_RESUMING:
            self._next = self._left_at + 1
            self._match = 0

    def propose(self, min_accept_prob: float) -> list[int]:
        """As many tokens as each have at least this chance of being used."""
        if self._next < 0:
            return []
        count = 0
        match = self._match
        chance = self._odds[match]
        while count < _MOST_DRAFT_TOKENS and chance >= min_accept_prob:
            count += 1
            match = _grown(match)
            chance *= self._odds[match]
        return list(map(ord, self._text[self._next : self._next + count].partition(_SEPARATOR)[0]))

    def _search(self) -> None:
        """Finds the longest earlier match of the text's end; of several, the first since the last run, or the last."""
        text = self._text
        before = len(self._text) - 1
        self._next = -1
        self._match = 0
        for length in range(1, min(_LONGEST_MATCH, before) + 1):
            ending = text[-length:]
            place = text.find(ending, max(self._left_at - length, 0), before) if self._left_at else -1
            if place < 0 and (place := text.rfind(ending, 0, before)) < 0:
                break
            self._next = place + length
            self._match = length


def _grown(match: int) -> int:
    """A match's length after one more right token. Going on past a changed token counts as a match of two."""
    return min((match or 2) + 1, _LONGEST_MATCH)
