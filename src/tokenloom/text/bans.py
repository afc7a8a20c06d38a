"""Holds tokens back while they may be the start of a banned string."""

from bisect import bisect_right
from collections.abc import Callable

from tokenloom.events import Token
from tokenloom.text.string_matcher import StringMatcher

_MOST_LINKED_MATCHES = 8


class BanGate:
    """A token that is drawn in place of a retracted one may complete a match that began before it.

    So the text before a possible match is held too, if it could begin another, and so on: but only a few times over,
    or the work for a token would grow with the answer. Of a match that began in text which has been let through, only
    the held part can be retracted.
    """

    def __init__(self, banned: StringMatcher[bytes]) -> None:
        self.num_released = 0  # tokens that have gone through, for good
        self._banned = banned
        self._released_tail = b""
        self._held: list[Token] = []
        self._held_bytes = b""
        self._ends: list[int] = []  # of each held token, in those bytes

    def push(self, token: Token, can_retract: Callable[[int, Token], bool]) -> list[Token] | int:
        """The tokens that are now safe; or, on a match, the index in the answer of the token to take back.

        That is the match's first held token that `can_retract` agrees to. If there is none, the match stands.
        """
        if not self._banned:
            self.num_released += 1
            return [token]
        checked = len(self._released_tail) + len(self._held_bytes)
        self._held.append(token)
        if not token.hidden:
            self._held_bytes += token.data
        self._ends.append(len(self._held_bytes))
        if found := self._banned.find(self._released_tail + self._held_bytes, checked):
            start = max(found[0] - len(self._released_tail), 0)
            for index in range(bisect_right(self._ends, start), len(self._held)):
                if can_retract(self.num_released + index, self._held[index]):
                    self._retract(index)
                    return self.num_released + index
        return self._release(self._count_safe())

    def flush(self) -> list[Token]:
        """All that is held, at the end of an answer."""
        return self._release(len(self._held))

    def _count_safe(self) -> int:
        count = len(self._held)
        for _ in range(_MOST_LINKED_MATCHES):
            text = self._released_tail + self._held_bytes[: self._bytes_before(count)]
            settled = self._banned.settled(text)
            if settled == len(text) or count == 0:
                break
            count = bisect_right(self._ends, settled - len(self._released_tail))
        return count

    def _bytes_before(self, index: int) -> int:
        return self._ends[index - 1] if index else 0

    def _retract(self, index: int) -> None:
        self._held_bytes = self._held_bytes[: self._bytes_before(index)]
        del self._held[index:]
        del self._ends[index:]

    def _release(self, count: int) -> list[Token]:
        if count == 0:
            return []
        size = self._bytes_before(count)
        self._released_tail = (self._released_tail + self._held_bytes[:size])[-self._banned.longest :]
        self._held_bytes = self._held_bytes[size:]
        self._ends = [end - size for end in self._ends[count:]]
        tokens = self._held[:count]
        del self._held[:count]
        self.num_released += count
        return tokens
