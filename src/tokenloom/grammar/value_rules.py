"""The grammar of a schema's values, in a notation."""

from collections.abc import Callable

from tokenloom.grammar import regex
from tokenloom.grammar.lark import Lark, literal, times
from tokenloom.grammar.member_rules import MemberRules, each_once
from tokenloom.grammar.notation import BARE_KEY, Escaper, Notation
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.numerals import Numerals
from tokenloom.grammar.schema.shapes import Scalar, Span
from tokenloom.grammar.schema.values import NUM_UNIQUE_BITS, Items, Members, Strings, Value


class ValueRules:
    """With `any_order`, an object's members need not come in their schema's order."""

    def __init__(self, lark: Lark, notation: Notation, any_order: bool) -> None:
        self.any_order = any_order
        self._lark = lark
        self._notation = notation
        self._names: dict[Value | None, str] = {}  # under None, the value that is anything
        self._marks: dict[str, str] = {}
        self._pending: list[tuple[str, Value]] = []
        self._escapers = {quote: Escaper(quote, notation.is_python) for quote in "\"'"[: 1 + notation.is_python]}

    def of(self, value: Value) -> str:
        name = self._name(value)
        self._finish()
        return name

    def containers(self, arrays: list[Items], objects: list[Members]) -> list[str]:
        """One alternative for each."""
        alternatives = self._containers(arrays, objects)
        self._finish()
        return alternatives

    def _finish(self) -> None:
        while self._pending:  # a loop, since a chain of references may be longer than Python's stack
            name, value = self._pending.pop()
            self._lark.define(name, *self._scalars(value), *self._containers(value.arrays, value.objects))

    def _name(self, value: Value) -> str:
        key = None if value.is_anything else value
        if key not in self._names:
            if value.arrays or value.objects:
                self._names[key] = self._lark.new_name()
                self._pending.append((self._names[key], value))
            else:
                alternatives = self._scalars(value)
                self._names[key] = alternatives[0] if len(alternatives) == 1 else self._lark.rule(*alternatives)
        return self._names[key]

    def _scalars(self, value: Value) -> list[str]:
        alternatives = [self._constants(value.constants)] if value.constants else []
        alternatives += [number_rule(self._lark, numerals) for numerals in value.numbers]
        return alternatives + [self._string(strings) for strings in value.strings]

    def _constants(self, constants: list[Scalar]) -> str:
        return self._lark.any_of([text for each in constants for text in self._notation.spellings(each)])

    def _string(self, strings: Strings) -> str:
        if quote := self._notation.quote:
            return self._lark.rule(f"{literal(quote)} {self._lark.up_to(quote, raw_text(strings))}")
        return self._lark.lexeme(self._quoted(strings.text, strings.length))

    def _quoted(self, text: Regex, length: Span) -> Regex:
        return regex.either(
            *(
                regex.sequence(regex.text(quote), escaper.escaped(text, length.least, length.most), regex.text(quote))
                for quote, escaper in self._escapers.items()
            )
        )

    def _containers(self, arrays: list[Items], objects: list[Members]) -> list[str]:
        comma = self._mark(",")
        members = MemberRules(self._lark, self._member, comma)
        lists = [item_rules(self._lark, each, self._name, self._constants, comma) for each in arrays]
        return [
            *(f"{self._mark('[')} {body} {self._mark(']')}" for body in lists),
            *(f"{self._mark('{')} {members.of(each, self.any_order)} {self._mark('}')}" for each in objects),
        ]

    def _member(self, name: str | Regex, value: Value) -> str:
        notation = self._notation
        if isinstance(name, str):
            key = self._lark.any_of([notation.write_key(name)] if notation.quote else notation.spellings(name))
        else:
            key = self._lark.lexeme(regex.both(name, BARE_KEY) if notation.quote else self._quoted(name, Span()))
        return f"{key} {self._mark(':')} {self._name(value)}"

    def _mark(self, text: str) -> str:
        if text not in self._marks:
            self._marks[text] = self._lark.lexeme(self._notation.mark(text))
        return self._marks[text]


def item_rules(
    lark: Lark, items: Items, item: Callable[[Value], str], any_of: Callable[[list[Scalar]], str], separator: str
) -> str:
    """All that stands between the brackets. The functions give the grammar of one item."""
    count = items.count
    if items.unique and items.rest is not None:
        # There are too few bits for a long enum. Values that share one exclude each other.
        groups = [items.unique[bit::NUM_UNIQUE_BITS] for bit in range(min(len(items.unique), NUM_UNIQUE_BITS))]
        has_room = "true" if count.most is None else f"bit_count_lt(_, {min(count.most, NUM_UNIQUE_BITS)})"
        some = each_once(lark, list(map(any_of, groups)), separator, f"bit_count_ge(_, {count.least})", has_room)
        return some if count.least else f"{some}?"
    first = items.prefix or ([items.rest] if items.rest else [])
    body = ""
    if items.rest is not None and count.most != len(first):
        most = None if count.most is None else count.most - len(first)
        body = f"({separator} {item(items.rest)}){times(max(count.least - len(first), 0), most)}"
    for index in reversed(range(len(first))):
        body = lark.rule(f"{separator if index else ''} {item(first[index])} {body}")
        body += "?" if index >= count.least else ""
    return body


def number_rule(lark: Lark, numerals: Numerals) -> str:
    return lark.rule(f"%json {numerals.text}") if isinstance(numerals.text, str) else lark.lexeme(numerals.text)


def raw_text(strings: Strings) -> Regex:
    """The strings themselves, with no quotes or escapes."""
    return regex.of_length(strings.text, strings.length.least, strings.length.most)
