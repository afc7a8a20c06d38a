"""From a `pattern`, which is searched for and may have assertions, to a regex for the whole string."""

import re

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.pattern_syntax import (
    Either,
    Lookahead,
    PatternReader,
    Piece,
    Remainder,
    Repeat,
    Sequence,
    Start,
    UnsupportedPattern,
)
from tokenloom.grammar.regex import Kind, Regex

_MOST_UNROLLED = 16
_DEEPEST = 200


def read_pattern(source: str, budget: Budget, generous: bool = False) -> Regex:
    """Strings in which every validator finds the pattern; or, if `generous`, all in which some validator might.

    The second kind is for ruling strings out. It raises UnsupportedPattern.
    """
    piece = PatternReader(source, generous, budget).read()
    translator = _Translator(generous, budget)
    later = translator.followed_by(piece, regex.ANY_TEXT, at_start=False)
    if isinstance(piece, Regex):
        found = regex.sequence(regex.ANY_TEXT, later)
    else:
        first = translator.followed_by(piece, regex.ANY_TEXT, at_start=True)
        found = regex.either(first, regex.sequence(regex.ANY_CHARACTER, regex.ANY_TEXT, later))
    if found.depth > _DEEPEST:
        raise UnsupportedPattern("it is nested too deeply")
    return found


class _Translator:
    """An assertion is about the rest of the string, so each piece is translated together with what follows it.

    Where that cannot be exact, the result matches less, or if `generous` more.
    """

    def __init__(self, generous: bool, budget: Budget) -> None:
        self._generous = generous
        self._budget = budget

    def followed_by(self, piece: Piece, rest: Regex, at_start: bool | None) -> Regex:
        """`at_start` says whether the piece begins the string. None if it may or may not."""
        self._budget.spend(1)
        match piece:
            case Regex():
                return regex.sequence(piece, rest)
            case Remainder():
                return piece.text
            case Start():
                holds = self._generous if at_start is None else at_start
                return rest if holds else regex.NO_TEXT
            case Lookahead():
                return regex.both(rest, self._allowed_by(piece, at_start))
            case Either():
                return regex.either(*(self.followed_by(each, rest, at_start) for each in piece.pieces))
            case Sequence():
                return self._sequence(piece.pieces, rest, at_start)
            case Repeat():
                return self._repeat(piece, rest, at_start)

    def _allowed_by(self, lookahead: Lookahead, at_start: bool | None) -> Regex:
        if not lookahead.is_negative:
            return self.followed_by(lookahead.piece, regex.ANY_TEXT, at_start)
        opposite = _Translator(not self._generous, self._budget)
        return regex.anything_but(opposite.followed_by(lookahead.piece, regex.ANY_TEXT, at_start))

    def _sequence(self, pieces: list[Piece], rest: Regex, at_start: bool | None) -> Regex:
        placed = []
        for piece in pieces:
            placed.append((piece, at_start))
            if isinstance(piece, Regex) and not piece.matches_empty:
                at_start = False
            elif at_start and not isinstance(piece, Start | Lookahead):
                at_start = None
        run: list[Regex] = []  # plain pieces, last first, which become one flat sequence
        for piece, place in reversed(placed):
            if isinstance(piece, Regex):
                run.append(piece)
            else:
                rest = self.followed_by(piece, regex.sequence(*reversed(run), rest), place)
                run = []
        return regex.sequence(*reversed(run), rest)

    def _repeat(self, piece: Repeat, rest: Regex, at_start: bool | None) -> Regex:
        if piece.most is not None and piece.most <= _MOST_UNROLLED:
            once_more = Either([piece.piece, regex.EMPTY_TEXT])
            unrolled = [piece.piece] * piece.least + [once_more] * (piece.most - piece.least)
            return self._sequence(unrolled, rest, at_start)
        # The last round is exact. In `((?!x).)*` the earlier ones are too, but x is then ruled out to the very end.
        banned: list[Regex] = []
        match piece.piece:
            case Sequence([Lookahead(is_negative=True) as lookahead, Regex(kind=Kind.CHARS) as plain]):
                banned += [] if self._generous else [regex.anything_but(self._allowed_by(lookahead, None))]
            case _:
                plain = self._before_the_last_round(piece.piece)
        earlier = regex.repeat(plain, max(piece.least - 1, 0), None if piece.most is None else piece.most - 1)
        rounds = regex.sequence(earlier, self.followed_by(piece.piece, rest, False if at_start is False else None))
        rounds = regex.both(rounds, regex.anything_but(regex.sequence(regex.ANY_TEXT, regex.either(*banned))))
        return rounds if piece.least else regex.either(rest, rounds)

    def _before_the_last_round(self, piece: Piece) -> Regex:
        match piece:
            case Regex():
                return piece
            case Sequence():
                return regex.sequence(*map(self._before_the_last_round, piece.pieces))
            case Either():
                return regex.either(*map(self._before_the_last_round, piece.pieces))
            case Repeat():
                return regex.repeat(self._before_the_last_round(piece.piece), piece.least, piece.most)
            case Lookahead(Remainder()):  # `$`
                return regex.EMPTY_TEXT if self._generous else regex.NO_TEXT
            case _:
                raise UnsupportedPattern("it repeats a group that has a lookahead or a ^")


# An escape, a class, a quantifier in braces, or a brace that is none.
_PART = re.compile(
    r"\\[pPxuU]\{[^{}]*\}|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\{(?=,?\d)\d*,?\s*\d*\}|\{", re.DOTALL
)
_IN_A_CLASS = re.compile(r"\\[dDwWsS]-(?!\])|\\.", re.DOTALL)


def to_rust_syntax(source: str) -> str:
    """A request's `regex`, with the spellings that Python takes and llguidance's Rust engine does not, respelled.

    `\\d` becomes ASCII, since nobody who asks for digits wants Arabic ones.
    """

    def in_a_class(found: re.Match[str]) -> str:
        escape = "[:digit:]" if found[0].startswith("\\d") else found[0][:2]
        return escape + ("\\-" if len(found[0]) == 3 else "")

    def respell(found: re.Match[str]) -> str:
        part = found[0]
        if part.startswith("["):
            return _IN_A_CLASS.sub(in_a_class, part)
        if part.startswith("{,"):
            return "{0" + part[1:]
        return {"{": "\\{", "\\Z": "\\z", "\\d": "[0-9]"}.get(part, part)

    return _PART.sub(respell, source)
