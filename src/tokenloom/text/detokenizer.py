"""Tokens into whole characters, up to a stop string."""

import codecs
from collections import deque

from tokenloom.events import Token
from tokenloom.text.string_matcher import StringMatcher


class Detokenizer:
    """Text that may yet become a stop string is held back, and each token is released with its first character."""

    def __init__(self, stops: StringMatcher[str], keep_stop: bool) -> None:
        self.stop: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._released = 0
        self._text = ""
        self._tokens: deque[Token] = deque()

    def push(self, token: Token, may_stop: bool) -> tuple[str, list[Token]]:
        """The text that is now safe to send, and the tokens that begin in it. A stop string sets `stop`."""
        known = len(self._text)
        token.offset = self._released + known
        self._tokens.append(token)
        if not token.hidden:
            self._text += self._decoder.decode(token.data)
        if not self._stops:
            return self._release(len(self._text))
        if may_stop and (found := self._stops.find(self._text, known)):
            place, self.stop = found
            return self._release(place + len(self.stop) if self._keep_stop else place)
        return self._release(self._stops.settled(self._text))

    def flush(self) -> tuple[str, list[Token]]:
        """What was held back, at the end of an answer that met no stop string."""
        return self._text + self._decoder.decode(b"", final=True), list(self._tokens)

    def _release(self, count: int) -> tuple[str, list[Token]]:
        text = self._text[:count]
        self._text = self._text[count:]
        self._released += count
        tokens = []
        while self._tokens and self._tokens[0].offset < self._released:
            tokens.append(self._tokens.popleft())
        return text, tokens
