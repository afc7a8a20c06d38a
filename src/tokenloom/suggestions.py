"""What a mistyped name was probably meant to be."""

import difflib
from collections.abc import Iterable

_LONGEST_NAME = 200  # comparing takes time in the square of the length
_LEAST_LIKENESS = 0.7


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """The end of an error's sentence, or nothing if no name is near. A model is also compared without its owner."""
    typed = typed[:_LONGEST_NAME]
    scores = {name: _likeness(typed.lower(), name.lower()) for name in sorted(names, key=len) if name != typed}
    best = max(scores, key=scores.__getitem__, default=None)
    return f"; did you mean {best}?" if best is not None and scores[best] >= _LEAST_LIKENESS else ""


def _likeness(typed: str, name: str) -> float:
    """Two models are not alike for having the same owner, nor two flags for their dashes."""
    typed, name = (each.rpartition("/")[2].lstrip("-") for each in (typed, name))
    ratio = difflib.SequenceMatcher(None, typed, name).ratio()
    is_its_start = len(typed) >= 4 and name.startswith(typed.replace(":", "-"))  # as Ollama would name it
    return max(ratio, _LEAST_LIKENESS + ratio / 10) if is_its_start else ratio
