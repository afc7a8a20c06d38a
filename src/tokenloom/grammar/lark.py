"""Writes a grammar in llguidance's dialect of Lark.

llguidance has a lexer under its parser. The lexer runs every *lexeme* that the parser can take next, side by side, for
as long as one of them goes on, and never backs up. So a lexeme must not be able to run on into what follows another.
"""

import json
from collections.abc import Sequence

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.charset import Charset
from tokenloom.grammar.regex import Kind, Regex

_ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """A lexeme for exactly this text; nothing at all for an empty one."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def times(least: int, most: int | None) -> str:
    """The suffix that repeats what comes before it."""
    usual = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return usual.get((least, most), f"{{{least},{'' if most is None else most}}}")


class Lark:
    """A grammar that is being written. Each method returns what stands for its result in a rule's body.

    Equal rules and equal lexemes are written once.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._lines: list[str] = []
        self._num_names = 0
        self._rules: dict[tuple[str, bool], str] = {}
        self._choices: dict[str, str] = {}
        self._terminals: dict[Regex, str] = {regex.ANY_TEXT: _ANY_TEXT, regex.EMPTY_TEXT: '""'}

    def text(self, start: str) -> str:
        """The whole grammar, with this body for its first rule."""
        return "\n".join([f"start: {_body(start)}", *self._lines])

    def new_name(self) -> str:
        """For a rule that has to be used before it is defined."""
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + "\n | ".join(map(_body, alternatives)))
        self._budget.spend(len(alternatives), len(self._lines[-1]))

    def rule(self, *alternatives: str, lazy: bool = False) -> str:
        key = ("\n | ".join(map(_body, alternatives)), lazy)
        if key not in self._rules:
            name = self._rules[key] = self.new_name()
            self.define(f"{name}[lazy]" if lazy else name, *alternatives)
        return self._rules[key]

    def lexeme(self, node: Regex) -> str:
        return "" if node is regex.EMPTY_TEXT else self._terminal(node)

    def any_of(self, texts: Sequence[str]) -> str:
        """One lexeme for all these texts."""
        literals = [literal(text) or '""' for text in texts]
        if len(literals) == 1:
            return literals[0]
        key = " | ".join(literals)
        if key not in self._choices:
            self._choices[key] = self.new_name().upper()
            self.define(self._choices[key], key)
        return self._choices[key]

    def lazy(self, node: Regex) -> str:
        """A lexeme that ends as soon as it matches, even if others could go on."""
        return self.rule(self._terminal(node), lazy=True)

    def up_to(self, marker: str, text: Regex = regex.ANY_TEXT, padding: str = "") -> str:
        """A text, its padding, and a marker that appears no sooner."""
        if text is regex.ANY_TEXT:  # the padding is then optional
            return self.lazy(regex.sequence(text, regex.text(marker)))
        whole = regex.sequence(text, regex.text(padding + marker))
        too_soon = regex.sequence(regex.containing(marker), regex.ANY_CHARACTER)
        return self.lazy(regex.both(whole, regex.anything_but(too_soon)))

    def _terminal(self, node: Regex) -> str:
        if node not in self._terminals:
            self._budget.spend(1 + (len(node.parts) + len(node.characters)) // 8)
            if (exact := _only_text(node)) is not None:
                self._terminals[node] = literal(exact)
            else:  # each part has a name of its own, since llguidance limits how deep brackets go
                name = self.new_name().upper()
                self.define(name, self._expression(node))
                self._terminals[node] = name
        return self._terminals[node]

    def _expression(self, node: Regex) -> str:
        if node.kind is Kind.BOTH and any(part.kind is not Kind.NOT for part in node.parts):
            # In this plain form llguidance can tell that whole slices of the vocabulary fit, and need not try each.
            wanted = [self._terminal(part) for part in node.parts if part.kind is not Kind.NOT]
            unwanted = [f"~{self._terminal(part.parts[0])}" for part in node.parts if part.kind is Kind.NOT]
            return " & ".join(wanted + unwanted)
        parts = [self._terminal(part) for part in node.parts]
        match node.kind:
            case Kind.CHARS:
                return _character_class(node.characters)
            case Kind.SEQUENCE:
                return " ".join(parts)
            case Kind.EITHER:
                return " | ".join(parts)
            case Kind.BOTH:
                return " & ".join(parts)
            case Kind.REPEAT:
                return parts[0] + times(node.least, node.most)
            case Kind.NOT:  # llguidance's complement is over bytes, and would let in what is not UTF-8
                return f"{_ANY_TEXT} & ~{parts[0]}"


def _body(text: str) -> str:
    return text.strip() or '""'


def _only_text(node: Regex) -> str | None:
    """The text of a plain literal."""
    characters = []
    for part in node.parts if node.kind is Kind.SEQUENCE else (node,):
        if len(part.characters) != 1 or part.characters[0][0] != part.characters[0][1]:
            return None
        characters.append(chr(part.characters[0][0]))
    return "".join(characters)


def _character_class(characters: Charset) -> str:
    if not characters:
        return r"/[^\x{0}-\x{10FFFF}]/"
    return "/[" + "".join(f"\\x{{{low:X}}}-\\x{{{high:X}}}" for low, high in characters) + "]/"
