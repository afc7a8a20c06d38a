"""Holds tokens back while they may be the start of a banned string."""

from collections.abc import Callable

from tokenloom.events import Token
from tokenloom.text.string_matcher import StringMatcher


class BanGate:
    def __init__(self, banned: StringMatcher[bytes]) -> None:
        self._banned = banned
        self._held: list[Token] = []
        self.passed = 0  # tokens that have gone through, for good

    def push(self, token: Token, can_retract: Callable[[int, Token], bool]) -> list[Token] | int:
        """The tokens that are now safe; or, on a match, the index in the answer of the token to take back.

        That is the match's first token that `can_retract` agrees to. If there is none, the match stands.
        """
        self._held.append(token)
        if not self._banned:
            return self.flush()
        pieces = [b"" if held.hidden else held.data for held in self._held]
        data = b"".join(pieces)
        if found := self._banned.find(data, len(data) - len(pieces[-1])):
            for index in range(_index_at(pieces, found[0]), len(pieces)):
                if can_retract(self.passed + index, self._held[index]):
                    del self._held[index:]
                    return self.passed + index
        # Any held token may yet be taken back, and its replacement may complete a match that began before it.
        # So the boundary moves back until no match could reach across it.
        count = len(pieces)
        while (settled := self._banned.settled(data)) < len(data):
            count = _index_at(pieces, settled)
            data = b"".join(pieces[:count])
        return self._release(count)

    def flush(self) -> list[Token]:
        return self._release(len(self._held))

    def _release(self, count: int) -> list[Token]:
        tokens, self._held = self._held[:count], self._held[count:]
        self.passed += count
        return tokens


def _index_at(pieces: list[bytes], place: int) -> int:
    for index, piece in enumerate(pieces):
        place -= len(piece)
        if place < 0:
            return index
    return len(pieces)
