"""What the readers of GBNF and of regexes share."""

import re

# The least and the most times that each sign allows.
REPEAT_SIGNS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Scanner:
    """Keeps a reader's place in its source. Each method moves past what it finds there, or else stays."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0

    def _take(self, text: str) -> bool:
        is_next = self._source.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._source, self._at)
        if found is not None:
            self._at = found.end()
        return found
