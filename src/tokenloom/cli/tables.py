"""Plain tables, which `grep` and `cut` can read too."""

import time
from collections.abc import Sequence

_UNITS = (("year", 365 * 86400), ("month", 30 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])


def harmless(text: str) -> str:
    """Without the characters by which a model's answer, or a file's header, could drive the terminal."""
    return text.translate(_CONTROLS)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[harmless(cell) or "-" for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def span(seconds: float) -> str:
    """Such as "3 days"."""
    unit, length = next((each for each in _UNITS if seconds >= each[1]), _UNITS[-1])
    count = max(round(seconds / length), 0)
    return f"{count} {unit}{'' if count == 1 else 's'}"


def ago(moment: float) -> str:
    return f"{span(time.time() - moment)} ago"
