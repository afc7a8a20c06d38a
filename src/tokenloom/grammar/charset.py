"""Sets of characters, as sorted ranges of code points. Surrogates are in no set, since UTF-8 cannot spell them."""

from bisect import bisect_right
from collections.abc import Iterable

Charset = tuple[tuple[int, int], ...]  # each range includes both of its ends

EVERY: Charset = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def from_ranges(ranges: Iterable[tuple[int, int]]) -> Charset:
    """They may come in any order, and overlap."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        elif low <= high:
            merged.append((low, high))
    return intersection(tuple(merged), EVERY)


def of(characters: Iterable[str]) -> Charset:
    return from_ranges((ord(character), ord(character)) for character in characters)


def union(*sets: Charset) -> Charset:
    return from_ranges(span for each in sets for span in each)


def intersection(first: Charset, second: Charset) -> Charset:
    common = []
    i = j = 0
    while i < len(first) and j < len(second):
        low = max(first[i][0], second[j][0])
        high = min(first[i][1], second[j][1])
        if low <= high:
            common.append((low, high))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def complement(characters: Charset) -> Charset:
    lows = [0, *(high + 1 for _, high in characters)]
    highs = [*(low - 1 for low, _ in characters), EVERY[-1][1]]
    return from_ranges(zip(lows, highs, strict=True))


def difference(first: Charset, second: Charset) -> Charset:
    return intersection(first, complement(second))


def contains(characters: Charset, character: str) -> bool:
    place = bisect_right(characters, ord(character), key=lambda span: span[0])
    return place > 0 and ord(character) <= characters[place - 1][1]
