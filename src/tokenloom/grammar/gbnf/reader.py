"""Reads GBNF's text."""

import re
from collections.abc import Callable

from tokenloom.grammar import charset, regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.gbnf.rules import ROOT, Alternatives, GbnfError, Item, Rules, Symbol, TokenSet
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.scanner import REPEAT_SIGNS, Scanner

# Newlines are space here. A rule ends where the next begins: that reads all that llama.cpp does, and a little more.
_SPACE = re.compile(r"(?:\s|#[^\r\n]*+)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_DEFINITION = re.compile(r"([A-Za-z0-9_-]++)\s*+::=")
_REPETITION = re.compile(r"[*+?]|\{\s*(\d{1,9})\s*(?:(,)\s*(\d{1,9})?\s*)?\}")
_CHARACTER = re.compile(r"\\x([0-9A-Fa-f]{2})|\\u([0-9A-Fa-f]{4})|\\U([0-9A-Fa-f]{8})|\\([tnr]|\W)|([^\\])")
_TOKEN = re.compile(r"(!?)(<\[(\d{1,10})\]>|<[^>]*>)")
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}


class GbnfReader(Scanner):
    """A group in brackets becomes a rule of its own. `token_named` finds the token for `<think>` or `<[1000]>`."""

    def __init__(self, source: str, token_named: Callable[[str], int | None], budget: Budget) -> None:
        super().__init__(source)
        self._token_named = token_named
        self._budget = budget
        self._rules: Rules = {}

    def read(self) -> Rules:
        self._match(_SPACE)
        while self._at < len(self._source):
            name = self._expect(_DEFINITION, "a rule, as in name ::= ...")[1]
            self._rules[name] = self._alternatives()
        used = (item.symbol for alternatives in self._rules.values() for items in alternatives for item in items)
        for symbol in (ROOT, *used):
            if isinstance(symbol, str) and symbol not in self._rules:
                raise GbnfError(f"there is no rule named {symbol[:80]}")
        return self._rules

    def _alternatives(self) -> Alternatives:
        alternatives = [self._sequence()]
        while self._take("|"):
            alternatives.append(self._sequence())
        return alternatives

    def _sequence(self) -> list[Item]:
        items: list[Item] = []
        while True:
            self._budget.spend(1)
            self._match(_SPACE)
            if items and (repetition := self._match(_REPETITION)):
                items[-1] = self._repeated(items[-1], repetition)
            elif (symbol := self._symbol()) is not None:
                items.append(Item(symbol))
            else:
                return items

    def _repeated(self, item: Item, repetition: re.Match[str]) -> Item:
        symbol = item.symbol if item.is_once else self._unnamed([[item]])
        if repetition[1] is None:
            return Item(symbol, *REPEAT_SIGNS[repetition[0]])
        least = int(repetition[1])
        if not repetition[2]:
            return Item(symbol, least, least) if least else Item(regex.EMPTY_TEXT)
        most = int(repetition[3]) if repetition[3] else None
        if most is not None and most < least:
            raise self._error("a repetition whose first bound is the lower")
        return Item(regex.EMPTY_TEXT) if most == 0 else Item(symbol, least, most)

    def _symbol(self) -> Symbol | None:
        if self._take('"'):
            points = []
            while not self._take('"'):
                points.append(self._character())
            return regex.sequence(*(regex.chars(charset.from_ranges([(point, point)])) for point in points))
        if self._take("["):
            return self._class()
        if self._take("."):
            return regex.ANY_CHARACTER
        if self._take("("):
            group = self._unnamed(self._alternatives())
            if not self._take(")"):
                raise self._error("a closing bracket")
            return group
        if found := self._match(_TOKEN):
            token = self._token_named(found[2])
            if token is None:
                raise GbnfError(f"{found[2][:80]} is not one of this model's tokens")
            return TokenSet(token, is_negated=bool(found[1]))
        if not _DEFINITION.match(self._source, self._at) and (found := self._match(_NAME)):
            return found[0]
        return None

    def _class(self) -> Regex:
        is_negated = self._take("^")
        ranges = []
        while not self._take("]"):
            low = high = self._character()
            if not self._source.startswith("-]", self._at) and self._take("-"):
                high = self._character()
            ranges.append((low, high))
        characters = charset.from_ranges(span for span in ranges if span[0] <= span[1])
        return regex.chars(charset.complement(characters) if is_negated else characters)

    def _character(self) -> int:
        self._budget.spend(1)
        *codes, escaped, plain = self._expect(_CHARACTER, "a character, or a known escape").groups()
        if any(codes):
            return int("".join(filter(None, codes)), 16)
        return ord(plain or _ESCAPES.get(escaped, escaped))

    def _unnamed(self, alternatives: Alternatives) -> str:
        name = f"({len(self._rules)} at {self._at})"
        self._rules[name] = alternatives
        return name

    def _expect(self, syntax: re.Pattern[str], what: str) -> re.Match[str]:
        found = self._match(syntax)
        if found is None:
            raise self._error(what)
        return found

    def _error(self, expected: str) -> GbnfError:
        line = self._source.count("\n", 0, self._at) + 1
        return GbnfError(f"line {line} should have {expected} at {self._source[self._at : self._at + 20]!r}")
