"""Follows whether an answer is still thinking, token by token."""

import codecs

from tokenloom.chat.formats import Thinking


class ThinkingState:
    """Counts one choice's thinking against its budget. It holds only plain values, so `copy.copy` makes a snapshot."""

    def __init__(self, style: Thinking | None, budget: int | None) -> None:
        self.tokens = 0  # of thinking, its closing marker included
        self._style = style
        self._budget = budget
        self._open = style is not None and style.opened
        self._tail = ""
        self._skips = tuple(style.skips) if style else ()  # those that the answer may still turn out to begin with
        self._unfinished = b""  # the start of a character

    def advance(self, data: bytes) -> None:
        style = self._style
        if style is None:
            return
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail += decoder.decode(self._unfinished + data)
        self._unfinished = decoder.getstate()[0]
        if self._open:
            self.tokens += 1
        elif self._tail.startswith(tuple(style.openings)):
            self._open = True
        elif not any(opening.startswith(self._tail) for opening in style.openings):
            self._style = None
        is_skipped = self._tail.startswith(self._skips)
        self._skips = tuple(skip for skip in self._skips if skip.startswith(self._tail))
        if is_skipped:
            self.tokens = 0
        if self._open and (is_skipped or style.closing in self._tail):
            self._style = None
            self._open = False
        elif self._open and not self._skips:
            self._tail = self._tail[-len(style.ending) :]

    def overdue(self) -> str:
        """The text that has to come now, if the budget is spent and no character is half written."""
        if self._style is None or not self._open or self._budget is None or self.tokens < self._budget:
            return ""
        if self._unfinished and self.tokens < self._budget + 3:  # a character has at most three more bytes
            return ""
        # Only with the model's own newlines does it read as the end. The model may have begun to write it already.
        for ending in (self._style.closing + self._style.after_closing, self._style.ending):
            if begun := max((size for size in range(len(ending)) if self._tail.endswith(ending[:size])), default=0):
                return ending[begun:]
        return self._style.ending
