"""Ways of writing JSON's values: JSON itself, Python's literals, and Gemma's bare keys and raw strings."""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from tokenloom.grammar import charset, regex
from tokenloom.grammar.charset import Charset
from tokenloom.grammar.regex import Kind, Regex

PYTHON_WORDS = {"True": True, "False": False, "None": None}
_NOT_IN_A_BARE_KEY = ":,{}[]<"
_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_CONTROLS: Charset = ((0, 0x1F),)
_MOST_INDENT = 64


@dataclass(frozen=True)
class Notation:
    """The default is JSON on one line, where nothing is left to choose and so all fixed text can be forced."""

    comma: str = ", "
    colon: str = ": "
    is_loose: bool = False  # the space after a comma or a colon is optional
    has_lines: bool = False  # members may be on indented lines of their own
    is_python: bool = False  # it also takes True, False and None; and single quotes, unless it has a `quote`
    quote: str = ""  # if set, strings are written as they are between two of these, and keys are bare

    def write(self, value: Any) -> str:
        """One of the spellings that it takes."""
        if isinstance(value, dict):
            members = (self.write_key(name) + self.colon + self.write(item) for name, item in value.items())
            return "{" + self.comma.join(members) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        if self.is_python and not self.quote and (value is None or isinstance(value, bool)):
            return repr(value)
        return json.dumps(value, ensure_ascii=False)

    def write_key(self, name: str) -> str:
        is_bare = self.quote and name and not set(name) & set(_NOT_IN_A_BARE_KEY)
        return name if is_bare else self.write(name)

    def spellings(self, scalar: Any) -> list[str]:
        if isinstance(scalar, str):
            text = self.write(scalar)
            return [text, "'" + text[1:-1].replace("'", "\\'") + "'"] if self.is_python and not self.quote else [text]
        return list(dict.fromkeys([json.dumps(scalar), repr(scalar)][: 1 + self.is_python]))

    def mark(self, text: str) -> Regex:
        """A comma, a colon or a bracket, with the space that may go with it."""
        line = regex.sequence(regex.text("\n"), regex.repeat(regex.text(" "), 0, _MOST_INDENT))
        line = line if self.has_lines else regex.NO_TEXT
        if text in "]}":
            return regex.sequence(regex.optional(line), regex.text(text))
        if text in "[{":
            return regex.sequence(regex.text(text), regex.optional(line))
        usual = self.comma if text == "," else self.colon
        spaces = regex.one_of(["", " "] if self.is_loose else [usual[1:]])
        return regex.sequence(regex.text(text), regex.either(spaces, line if text == "," else regex.NO_TEXT))


JSON = Notation()
BARE_KEY = regex.repeat(regex.chars(charset.complement(charset.of(_NOT_IN_A_BARE_KEY))), 1)


class Escaper:
    """Turns a regex for decoded strings into one for what stands between their quotes."""

    def __init__(self, quote: str, is_python: bool) -> None:
        self._quote = quote
        self._is_python = is_python
        self._escaped: dict[Regex, Regex] = {}

    def escaped(self, node: Regex, least: int = 0, most: int | None = None) -> Regex:
        """The bounds are on the decoded length."""
        if node is regex.ANY_TEXT:
            return regex.repeat(regex.either(self._escape(regex.ANY_CHARACTER), _any_code()), least, most)
        if least == 0 and most is None:
            return self._escape(node)
        return regex.both(self._escape(node), regex.repeat(self._escape(regex.ANY_CHARACTER), least, most))

    def _escape(self, node: Regex) -> Regex:
        if node not in self._escaped:
            if node.kind is Kind.CHARS:
                escaped = _spellings(node.characters, self._quote, self._is_python)
            else:
                escaped = regex.with_parts(node, map(self._escape, node.parts))
            if node.kind is Kind.NOT:  # or it would take in raw quotes and broken escapes
                escaped = regex.both(self._escape(regex.ANY_TEXT), escaped)
            self._escaped[node] = escaped
        return self._escaped[node]


@lru_cache(maxsize=4096)
def _spellings(characters: Charset, quote: str, is_python: bool) -> Regex:
    """Every spelling that we take for one of these characters. A complement is sound only because none is left out."""
    # Templates put a Python string's newlines and tabs in as they are, so models do too.
    controls = charset.difference(_CONTROLS, charset.of("\n\t")) if is_python else _CONTROLS
    plain = charset.difference(characters, charset.union(controls, charset.of(quote + "\\")))
    letters = _SHORT_ESCAPES | ({"'": "'"} if is_python else {})
    short = charset.of(letter for character, letter in letters.items() if charset.contains(characters, character))
    coded = [chr(code) for code in range(0x20) if chr(code) not in letters and charset.contains(characters, chr(code))]
    long = regex.sequence(regex.text("u00"), regex.one_of(f"{ord(character):02x}" for character in coded))
    return regex.either(regex.chars(plain), regex.sequence(regex.text("\\"), regex.either(regex.chars(short), long)))


@cache
def _any_code() -> Regex:
    """A character by its code: in one escape, or in a whole pair of surrogates."""

    def code(first: str, second: str) -> Regex:
        digits = [regex.chars(charset.of(each + each.upper())) for each in (first, second, every, every)]
        return regex.sequence(regex.text("\\u"), *digits)

    every = "0123456789abcdef"
    pair = regex.sequence(code("d", "89ab"), code("d", "cdef"))
    return regex.either(code(every.replace("d", ""), every), code("d", "01234567"), pair)
