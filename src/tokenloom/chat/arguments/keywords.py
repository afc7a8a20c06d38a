"""Arguments as Python's keywords."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.chat.arguments.literal import read_value
from tokenloom.chat.arguments.syntax import quoted
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar import charset, regex
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.member_rules import MemberRules
from tokenloom.grammar.notation import Notation
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.values import Value
from tokenloom.grammar.value_rules import ValueRules

PYTHON = Notation(is_loose=True, is_python=True)
_FREE_NAME = regex.repeat(regex.chars(charset.complement(charset.of("=(), \n"))), 1)


@dataclass(frozen=True)
class Keywords:
    """`city="Oslo", days=2`."""

    notation: Notation = PYTHON
    markers: tuple[str, ...] = ()
    exits: tuple[str, ...] = ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(f"{name}={self.notation.write(value)}" for name, value in arguments.items())

    def unwritable_names(self, schema: Value) -> list[str]:
        return [name for name in schema.names() if "=" in name or name.startswith((" ", ")", ","))]

    def rules(self, lark: Lark, any_order: bool) -> Callable[[Value], str]:
        values = ValueRules(lark, self.notation, any_order)

        def member(name: str | Regex, value: Value) -> str:
            names = regex.text(name) if isinstance(name, str) else regex.both(name, _FREE_NAME)
            key = lark.lexeme(regex.sequence(names, regex.text("=")))
            return f"{key} {values.of(value)}"

        members = MemberRules(lark, member, lark.lexeme(self.notation.mark(",")))
        return lambda schema: lark.rule(*(members.of(each, any_order) for each in schema.objects))

    def read(self, reader: Reader, schema: Value, tail: str, sink: Sink) -> Parsing[None]:
        opening = "{"
        while not (yield from reader.starts_with([")"])):
            if (name := (yield from reader.collect("="))) is None:
                return
            sink(f"{opening}{quoted(name.lstrip(', '))}: ")
            opening = ", "
            yield from read_value(reader, self.notation, sink)
        sink("{}" if opening == "{" else "}")
