"""Learns how often a model's guesses are right."""

from bisect import bisect

_LEADS = (0.3, 0.7, 1.2, 2.0, 3.5)  # the bounds between the classes of guess
_PRIOR = (0.35, 0.45, 0.6, 0.75, 0.85, 0.95)
_PRIOR_OF_ANY = 0.65
_LEARNING_RATE = 0.03


class DraftOdds:
    """A guess's chance, given that those before it were right."""

    def __init__(self) -> None:
        self.of_any = _PRIOR_OF_ANY  # for one that has yet to be made
        self._by_lead = list(_PRIOR)

    def of(self, lead: float) -> float:
        return self._by_lead[bisect(_LEADS, lead)]

    def record(self, lead: float, was_right: bool) -> None:
        index = bisect(_LEADS, lead)
        self._by_lead[index] += _LEARNING_RATE * (was_right - self._by_lead[index])
        self.of_any += _LEARNING_RATE * (was_right - self.of_any)
