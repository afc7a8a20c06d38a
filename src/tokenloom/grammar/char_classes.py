"""The classes of characters in a pattern, as ECMAScript reads them and as Python does.

JSON Schema names the first, and many validators use the second. They differ: `\\d` is ASCII only in the first.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from tokenloom.grammar import charset
from tokenloom.grammar.charset import Charset

_MOST_RANGES = 128
_BEYOND_ASCII = charset.complement(((0, 0x7F),))
_ECMA = {
    "d": "[0-9]",
    "w": "[0-9A-Za-z_]",
    "s": "[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]",
}


class CharClass(NamedTuple):
    """A class under each of the two readings."""

    ecma: Charset
    python: Charset

    @classmethod
    def exactly(cls, characters: Charset) -> "CharClass":
        return cls(characters, characters)

    @classmethod
    def joined(cls, members: "list[CharClass]") -> "CharClass":
        return cls(charset.union(*(each.ecma for each in members)), charset.union(*(each.python for each in members)))

    def negated(self) -> "CharClass":
        return CharClass(charset.complement(self.ecma), charset.complement(self.python))

    def ignoring_case(self) -> "CharClass":
        return CharClass(_in_any_case(self.ecma, ascii_only=True), _in_any_case(self.python, ascii_only=False))

    def characters(self, generous: bool) -> Charset:
        """Those of both readings, or if `generous` those of either."""
        found = charset.union(*self) if generous else charset.intersection(*self)
        if self.ecma == self.python or len(found) <= _MOST_RANGES:
            return found
        # Python's \w has hundreds of ranges, which would exhaust the lexer. So all beyond ASCII is in, or out.
        return charset.union(found, _BEYOND_ASCII) if generous else charset.difference(found, _BEYOND_ASCII)


DOT = CharClass(charset.of("\n\r\u2028\u2029"), charset.of("\n")).negated()


@cache
def shorthand(letter: str) -> CharClass:
    """For one of d, w and s, or its capital."""
    if letter.isupper():
        return shorthand(letter.lower()).negated()
    ecma, python = (re.finditer(f"{each}+", _all_characters()) for each in (_ECMA[letter], f"\\{letter}"))
    return CharClass(*(charset.from_ranges((run.start(), run.end() - 1) for run in runs) for runs in (ecma, python)))


@lru_cache(maxsize=256)
def unicode_property(name: str) -> CharClass | None:
    """For `\\p{name}`. None if there is no such property."""
    try:
        runs = regex.finditer(f"\\p{{{name}}}+", _all_characters())
    except regex.error:
        return None
    return CharClass.exactly(charset.from_ranges((run.start(), run.end() - 1) for run in runs))


def _all_characters() -> str:
    return "".join(map(chr, range(charset.EVERY[-1][1] + 1)))


@cache
def _case_groups() -> list[str]:
    """The characters that differ only in case, such as K, k and the kelvin sign."""
    groups: dict[str, str] = {}
    for character in _all_characters():
        if character.lower() != character.upper():
            key = character.upper() if len(character.upper()) == 1 else character
            groups[key.lower()[0]] = groups.get(key.lower()[0], "") + character
    return list(groups.values())


@lru_cache(maxsize=1024)
def _in_any_case(characters: Charset, ascii_only: bool) -> Charset:
    added = []
    for group in _case_groups():
        if ascii_only and not group.isascii() and any(map(str.isascii, group)):
            group = "".join(filter(str.isascii, group))
        if any(charset.contains(characters, each) for each in group):
            added.append(group)
    return charset.union(characters, charset.of("".join(added)))
