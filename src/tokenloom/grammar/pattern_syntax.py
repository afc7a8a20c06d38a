"""Reads a JSON Schema `pattern`: ECMAScript's syntax, with what people bring to it from Python and PCRE."""

import re
from dataclasses import dataclass

from tokenloom.grammar import char_classes, charset, regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.char_classes import CharClass
from tokenloom.grammar.regex import Kind, Regex
from tokenloom.grammar.scanner import REPEAT_SIGNS, Scanner

_QUANTIFIER = re.compile(r"[*+?]|\{(?=,?\d)(\d*)(,?)(\d*)\}")
_GROUP = re.compile(r"\?(?:P?<\w+>|([is]*):)")
_FLAGS = re.compile(r"\(\?([isu]+)\)")
_CODE = re.compile(r"[xu]\{([0-9A-Fa-f]{1,6})\}|x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})")
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9A-Fa-f]{2})")
_PROPERTY = re.compile(r"([pP])(?:\{([\w =]{1,60})\}|([A-Z]))")
_OCTAL = re.compile(r"0[0-7]{0,2}")
_CONTROL = re.compile(r"c([A-Za-z])")
_POSIX = re.compile(r"\[:[a-z]+:\]")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "b": "\b"}
_MOST_REPEATS = 1 << 24


class UnsupportedPattern(Exception):
    """The pattern is malformed, or is not regular."""


@dataclass(frozen=True)
class Start:
    """`^`."""


@dataclass(frozen=True)
class Lookahead:
    """What has to follow, or must not. `$` is one too."""

    piece: "Piece"
    is_negative: bool = False


@dataclass(frozen=True)
class Remainder:
    """All that is left of the text."""

    text: Regex


@dataclass(frozen=True)
class Sequence:
    """Pieces one after another, some of which have assertions."""

    pieces: "list[Piece]"


@dataclass(frozen=True)
class Either:
    """Alternatives, some of which have assertions."""

    pieces: "list[Piece]"


@dataclass(frozen=True)
class Repeat:
    """A repeated piece that has assertions."""

    piece: "Piece"
    least: int
    most: int | None


Piece = Regex | Start | Lookahead | Remainder | Sequence | Either | Repeat  # a Regex wherever it has no assertion


class PatternReader(Scanner):
    """Where dialects differ it takes what all of them match, or if `generous` what any of them does."""

    def __init__(self, source: str, generous: bool, budget: Budget) -> None:
        super().__init__(source)
        self._generous = generous
        self._budget = budget
        self._flags = ""

    def read(self) -> Piece:
        piece = self._alternatives()
        if self._at < len(self._source):
            raise UnsupportedPattern("a bracket closes nothing")
        return piece

    def _alternatives(self) -> Piece:
        pieces = [self._sequence()]
        while self._take("|"):
            pieces.append(self._sequence())
        plain = [piece for piece in pieces if isinstance(piece, Regex)]
        if len(plain) == len(pieces):
            return regex.either(*plain)
        return pieces[0] if len(pieces) == 1 else Either(pieces)

    def _sequence(self) -> Piece:
        pieces: list[Piece] = []
        while self._source[self._at : self._at + 1] not in ("", "|", ")"):
            self._budget.spend(2)
            if flags := self._match(_FLAGS):
                self._flags += flags[1]
            else:
                pieces.append(self._repeated(self._atom()))
                pieces[-2:] = _folded(pieces[-2:])
        plain = [piece for piece in pieces if isinstance(piece, Regex)]
        return regex.sequence(*plain) if len(plain) == len(pieces) else Sequence(pieces)

    def _repeated(self, piece: Piece) -> Piece:
        found = self._match(_QUANTIFIER)
        if found is None:
            return piece
        if self._take("+"):
            raise UnsupportedPattern("it has a possessive quantifier")
        self._take("?")  # a lazy quantifier matches the same texts
        least, most = _bounds(found)
        return regex.repeat(piece, least, most) if isinstance(piece, Regex) else Repeat(piece, least, most)

    def _atom(self) -> Piece:
        if self._match(_QUANTIFIER):
            raise UnsupportedPattern("a quantifier repeats nothing")
        if self._take("("):
            return self._group()
        if self._take("^") or self._take("\\A"):
            return Start()
        if self._take("\\Z") or self._take("\\z"):
            return Lookahead(Remainder(regex.EMPTY_TEXT))
        if self._take("$"):  # in Python it also matches before a last newline
            return Lookahead(Remainder(regex.optional(regex.text("\n")) if self._generous else regex.EMPTY_TEXT))
        if self._take("\\b") or self._take("\\B"):
            raise UnsupportedPattern("it has a word boundary")
        if self._take("."):
            members = CharClass.exactly(charset.EVERY) if "s" in self._flags else char_classes.DOT
        elif self._take("["):
            members = self._class()
        else:
            members = self._cased(_as_class(self._member()))
        return regex.chars(members.characters(self._generous))

    def _group(self) -> Piece:
        outer_flags = self._flags
        piece: Piece
        if self._take("?="):
            piece = Lookahead(self._alternatives())
        elif self._take("?!"):
            self._generous = not self._generous
            piece = Lookahead(self._alternatives(), is_negative=True)
            self._generous = not self._generous
        else:
            if opening := self._match(_GROUP):
                self._flags += opening[1] or ""
            elif self._take("?"):
                raise UnsupportedPattern("it has a lookbehind, or a group of an unknown kind")
            piece = self._alternatives()
        if not self._take(")"):
            raise UnsupportedPattern("a bracket is never closed")
        self._flags = outer_flags
        return piece

    def _class(self) -> CharClass:
        is_negated = self._take("^")
        members = []
        # A first `]` is a member, as in Python; or, with no other to close the class, it is ECMAScript's `[^]`.
        if self._source.startswith("]", self._at) and "]" in self._source[self._at + 1 :].partition("[")[0]:
            members.append(_as_class(self._member()))
        while not self._take("]"):
            self._budget.spend(2)
            if self._match(_POSIX):
                raise UnsupportedPattern("validators do not know POSIX's classes")
            low = self._member()
            if isinstance(low, int) and not self._source.startswith("-]", self._at) and self._take("-"):
                members.append(_range(low, self._member()))
            else:
                members.append(_as_class(low))
        self._budget.spend(sum(len(each.python) for each in members) // 2)
        joined = self._cased(CharClass.joined(members))
        return joined.negated() if is_negated else joined

    def _member(self) -> int | CharClass:
        """A code point, or a class such as `\\d`."""
        if not self._take("\\"):
            return ord(self._next())
        if code := self._match(_CODE):
            point = int("".join(filter(None, code.groups())), 16)
            if 0xD800 <= point < 0xDC00 and (low := self._match(_LOW_SURROGATE)):
                return 0x10000 + ((point - 0xD800) << 10) + int(low[1], 16) - 0xDC00
            return point
        if named := self._match(_PROPERTY):
            members = self._property(named[2] or named[3])
            return members.negated() if named[1] == "P" else members
        if octal := self._match(_OCTAL):
            return int(octal[0], 8)
        if control := self._match(_CONTROL):
            return ord(control[1]) % 32
        letter = self._next()
        if letter in "dDwWsS":
            self._budget.spend(len(char_classes.shorthand(letter).python) // 8)
            return char_classes.shorthand(letter)
        if letter.isascii() and letter.isalnum() and letter not in _ESCAPES:
            raise UnsupportedPattern(f"\\{letter} is a backreference, or unknown")
        return ord(_ESCAPES.get(letter, letter))

    def _property(self, name: str) -> CharClass:
        self._budget.spend(2000)  # it may take a pass over all of Unicode
        members = char_classes.unicode_property(name)
        if members is None:
            raise UnsupportedPattern(f"{name} is no property of characters")
        return members

    def _cased(self, members: CharClass) -> CharClass:
        if "i" not in self._flags:
            return members
        self._budget.spend(200)
        return members.ignoring_case()

    def _next(self) -> str:
        if self._at == len(self._source):
            raise UnsupportedPattern("it ends too soon")
        self._at += 1
        return self._source[self._at - 1]


def _folded(pair: list[Piece]) -> list[Piece]:
    """A lookahead at one character, before a piece that has one, is part of that piece. So it may be repeated."""
    match pair:
        case [Lookahead(Regex(kind=Kind.CHARS) as first, is_negative), Regex(matches_empty=False) as piece]:
            allowed = regex.chars(charset.complement(first.characters)) if is_negative else first
            return [regex.both(piece, regex.sequence(allowed, regex.ANY_TEXT))]
    return pair


def _bounds(quantifier: re.Match[str]) -> tuple[int, int | None]:
    if quantifier[0] in "*+?":
        return REPEAT_SIGNS[quantifier[0]]
    low, comma, high = quantifier.groups()
    if any(len(count) > 9 or int(count or 0) > _MOST_REPEATS for count in (low, high)):
        raise UnsupportedPattern(f"it repeats something more than {_MOST_REPEATS} times")
    if not comma:
        return int(low), int(low)
    return int(low or 0), int(high) if high else None


def _as_class(member: int | CharClass) -> CharClass:
    return CharClass.exactly(charset.from_ranges([(member, member)])) if isinstance(member, int) else member


def _range(low: int, high: int | CharClass) -> CharClass:
    if not isinstance(high, int):  # as in [a-\d], where the hyphen is itself
        return CharClass.joined([_as_class(low), _as_class(ord("-")), high])
    if high < low:
        raise UnsupportedPattern("a range of characters runs backwards")
    return CharClass.exactly(charset.from_ranges([(low, high)]))
