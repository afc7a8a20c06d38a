"""Regular expressions as trees, with intersection and complement. Each one describes whole texts.

Build them with the functions below. Equal trees are then one object, so a part that is shared costs nothing to
compare, hash or write out again.
"""

import enum
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from tokenloom.grammar import charset
from tokenloom.grammar.charset import Charset


class Kind(enum.Enum):
    """What a node does with its parts."""

    CHARS = enum.auto()
    SEQUENCE = enum.auto()
    EITHER = enum.auto()
    REPEAT = enum.auto()
    BOTH = enum.auto()
    NOT = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class Regex:
    """One node. It never changes, so any thread may use it."""

    kind: Kind
    parts: tuple["Regex", ...]
    characters: Charset  # of CHARS
    least: int  # of REPEAT
    most: int | None
    matches_empty: bool
    min_length: int  # a lower bound
    depth: int


_made: weakref.WeakValueDictionary[tuple[object, ...], Regex] = weakref.WeakValueDictionary()


def _node(
    kind: Kind, parts: tuple[Regex, ...] = (), characters: Charset = (), least: int = 0, most: int | None = None
) -> Regex:
    key = (kind, parts, characters, least, most)
    node = _made.get(key)
    if node is None:
        depth = 1 + max((part.depth for part in parts), default=0)
        node = _made[key] = Regex(*key, *_at_its_shortest(kind, parts, least), depth)
    return node


def _at_its_shortest(kind: Kind, parts: tuple[Regex, ...], least: int) -> tuple[bool, int]:
    """Whether such a node matches the empty text, and a lower bound on the length of what it matches."""
    empties = [part.matches_empty for part in parts]
    lengths = [part.min_length for part in parts]
    match kind:
        case Kind.CHARS:
            return False, 1
        case Kind.SEQUENCE:
            return all(empties), sum(lengths)
        case Kind.EITHER:
            return any(empties), min(lengths)
        case Kind.REPEAT:
            return least == 0 or empties[0], least * lengths[0]
        case Kind.BOTH:
            return all(empties), max(lengths)
        case Kind.NOT:
            return not empties[0], 0


def chars(characters: Charset) -> Regex:
    """Any one of these."""
    return _node(Kind.CHARS, characters=characters)


NO_TEXT = chars(())
EMPTY_TEXT = _node(Kind.SEQUENCE)
ANY_CHARACTER = chars(charset.EVERY)
ANY_TEXT = _node(Kind.REPEAT, (ANY_CHARACTER,))


def text(literal: str) -> Regex:
    return sequence(*map(_character, literal))


@lru_cache(maxsize=1024)
def _character(character: str) -> Regex:
    return chars(charset.of(character))


def one_of(literals: Iterable[str]) -> Regex:
    return either(*map(text, literals))


def sequence(*parts: Regex) -> Regex:
    if NO_TEXT in parts:
        return NO_TEXT
    kept = tuple(part for part in parts if part is not EMPTY_TEXT)
    return kept[0] if len(kept) == 1 else _node(Kind.SEQUENCE, kept)


def either(*parts: Regex) -> Regex:
    kept = _flattened(Kind.EITHER, parts, without=NO_TEXT)
    if ANY_TEXT in kept:
        return ANY_TEXT
    if len(kept) > 1:
        return _node(Kind.EITHER, kept)
    return kept[0] if kept else NO_TEXT


def both(*parts: Regex) -> Regex:
    kept = _flattened(Kind.BOTH, parts, without=ANY_TEXT)
    if NO_TEXT in kept:
        return NO_TEXT
    if EMPTY_TEXT in kept:
        return EMPTY_TEXT if all(part.matches_empty for part in kept) else NO_TEXT
    if len(kept) > 1:
        return _node(Kind.BOTH, kept)
    return kept[0] if kept else ANY_TEXT


def repeat(part: Regex, least: int = 0, most: int | None = None) -> Regex:
    if most is not None and most < least:
        return NO_TEXT
    if part is NO_TEXT:
        return NO_TEXT if least else EMPTY_TEXT
    if most == 0 or part is EMPTY_TEXT:
        return EMPTY_TEXT
    if least == most == 1:
        return part
    return _node(Kind.REPEAT, (part,), least=0 if part.matches_empty else least, most=most)


def optional(part: Regex) -> Regex:
    return repeat(part, 0, 1)


def anything_but(part: Regex) -> Regex:
    if part is NO_TEXT:
        return ANY_TEXT
    if part is ANY_TEXT:
        return NO_TEXT
    return part.parts[0] if part.kind is Kind.NOT else _node(Kind.NOT, (part,))


def of_length(part: Regex, least: int, most: int | None) -> Regex:
    """Those of its texts that have this many characters."""
    return both(part, repeat(ANY_CHARACTER, least, most))


def containing(literal: str) -> Regex:
    return sequence(ANY_TEXT, text(literal), ANY_TEXT)


def with_parts(node: Regex, parts: Iterable[Regex]) -> Regex:
    """A node of the same kind, over other parts."""
    match node.kind:
        case Kind.CHARS:
            return node
        case Kind.SEQUENCE:
            return sequence(*parts)
        case Kind.EITHER:
            return either(*parts)
        case Kind.BOTH:
            return both(*parts)
        case Kind.REPEAT:
            (part,) = parts
            return repeat(part, node.least, node.most)
        case Kind.NOT:
            return anything_but(*parts)


def _flattened(kind: Kind, parts: tuple[Regex, ...], without: Regex) -> tuple[Regex, ...]:
    inner = (each for part in parts for each in (part.parts if part.kind is kind else (part,)))
    return tuple(dict.fromkeys(each for each in inner if each is not without))
