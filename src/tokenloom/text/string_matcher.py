"""Looking for several strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import AnyStr, Generic


class StringMatcher(Generic[AnyStr]):
    """A fixed set of strings. It keeps no state, so the choices of a request share one."""

    def __init__(self, strings: Iterable[AnyStr]) -> None:
        self._sorted: list[AnyStr] = sorted(set(strings))
        self.longest = max(map(len, self._sorted), default=0)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def find(self, text: AnyStr, ending_after: int = 0) -> tuple[int, AnyStr] | None:
        """The earliest match that ends past `ending_after`: its place, and the shortest string there."""
        places = ((text.find(string, max(ending_after - len(string) + 1, 0)), string) for string in self._sorted)
        return min((found for found in places if found[0] >= 0), default=None)

    def settled(self, text: AnyStr) -> int:
        """The length of the part in which no further text could start a match."""
        for start in range(max(len(text) - self.longest + 1, 0), len(text)):
            tail = text[start:]
            place = bisect_left(self._sorted, tail)
            if any(string.startswith(tail) and string != tail for string in self._sorted[place : place + 2]):
                return start
        return len(text)
