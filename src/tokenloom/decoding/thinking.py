"""Follows whether an answer is still thinking, token by token."""

import codecs

from tokenloom.text.reasoning import Thinking


class ThinkingState:
    """Counts one choice's thinking against its budget. It holds only plain values, so `copy.copy` makes a snapshot."""

    def __init__(self, style: Thinking | None, budget: int | None) -> None:
        self.tokens = 0  # of thinking, its closing marker included
        self._style = style
        self._budget = budget
        self._open = style is not None and style.opened
        self._tail = ""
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
        elif self._tail.startswith(style.opening):
            self._open = True
        elif not style.opening.startswith(self._tail):
            self._style = None
        if self._open and style.closing in self._tail:
            self._style = None
            self._open = False
        elif self._open:
            self._tail = self._tail[-len(style.closing) :]

    def overdue(self) -> str:
        """The marker that has to come now, if the budget is spent and no character is half written."""
        if self._style is None or not self._open or self._budget is None or self.tokens < self._budget:
            return ""
        if self._unfinished and self.tokens < self._budget + 3:  # a character has at most three more bytes
            return ""
        return self._style.closing
