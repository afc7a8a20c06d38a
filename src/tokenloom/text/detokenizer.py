"""Tokens into whole characters, up to a stop string."""

import codecs
from collections import deque
from typing import Protocol

from tokenloom.events import Token
from tokenloom.text.string_matcher import StringMatcher


class Preamble(Protocol):
    """Knows the part at the start of a reply to which stop strings do not apply."""

    has_ended: bool

    def push(self, text: str) -> int:
        """Takes the next text, and returns how many characters so far are known to be in that part."""


class Detokenizer:
    """Text that may yet become a stop string is held back, and each token is released with its first character."""

    def __init__(self, stops: StringMatcher[str], keep_stop: bool, preamble: Preamble | None = None) -> None:
        self.stop: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._preamble = preamble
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
        exempt = 0
        if self._preamble is not None and not self._preamble.has_ended:
            exempt = self._preamble.push(self._text[known:]) - self._released
            if not self._preamble.has_ended:
                return self._release(exempt)
            known = exempt
        answer = self._text[exempt:]
        if may_stop and (found := self._stops.find(answer, known - exempt)):
            place, self.stop = found
            return self._release(exempt + (place + len(self.stop) if self._keep_stop else place))
        return self._release(exempt + self._stops.settled(answer))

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
