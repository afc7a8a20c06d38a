"""Lengths of time, as Ollama's `keep_alive` has them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(?:{_NUMBER}|(?:{_PART.pattern}){{1,8}})")
_A_CENTURY = 100 * 365 * 86400


def parse_duration(value: object) -> float:
    """Seconds, from a number of them or from text such as 5m or 1h30m. A negative one means for ever."""
    if isinstance(value, str) and _DURATION.fullmatch(text := value.strip()):
        parts = _PART.findall(text)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts) if parts else abs(float(text))
        value = -seconds if text.startswith("-") else seconds
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("should be seconds, or a duration such as 30s, 5m or 1h30m; -1 is for ever")
    return float(value) if 0 <= value < _A_CENTURY else math.inf
