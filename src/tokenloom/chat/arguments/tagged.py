"""Each argument between tags of its own, with strings written as they are."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenloom.chat.arguments.bare_text import Place, all_strings, kind_of, kinds_of, other_scalars
from tokenloom.chat.arguments.literal import read_raw_string, read_value
from tokenloom.chat.arguments.syntax import quoted
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar import charset, regex
from tokenloom.grammar.lark import Lark, literal
from tokenloom.grammar.member_rules import MemberRules
from tokenloom.grammar.notation import JSON, Notation
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.values import Value
from tokenloom.grammar.value_rules import ValueRules, number_rule
from tokenloom.options.json_text import parse_json

KINDS = ("string", "number", "boolean", "null", "array", "object")
FREE_NAME = regex.repeat(regex.chars(charset.complement(charset.of('<>"/\n'))), 1)
_BRACKETS = {"array": "[", "object": "{"}


@dataclass(frozen=True)
class Tagged:
    """`<parameter=city>Oslo</parameter>`. `{name}` in `after_value` stands for the parameter's name."""

    before_key: str
    after_key: str
    after_value: str
    typed: tuple[tuple[str, str], ...] = ()  # kinds of value, each with the text that it has in place of `after_key`
    separator: str = ""
    notation: Notation = JSON

    @property
    def markers(self) -> tuple[str, ...]:
        return self.before_key, *self._after_keys(), self.after_value, self.separator

    @property
    def exits(self) -> tuple[str, ...]:
        return (self.after_value.rstrip(),)

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = []
        for name, value in arguments.items():
            text = value if isinstance(value, str) else self.notation.write(value)
            opening = self.before_key + name + dict(self.typed).get(kind_of(value), self.after_key)
            members.append(opening + text + self.after_value.replace("{name}", name))
        return self.separator.join(members)

    def unwritable_names(self, schema: Value) -> list[str]:
        return [name for name in schema.names() if any(text in name + text[:-1] for text in self._after_keys())]

    def rules(self, lark: Lark, any_order: bool) -> Callable[[Value], str]:
        values = ValueRules(lark, self.notation, any_order)

        def arguments(schema: Value) -> str:
            member = partial(self._member, lark, values, Place(frozenset([schema])))
            members = MemberRules(lark, member, literal(self.separator))
            objects = schema.objects
            if "{name}" in self.after_value:  # no grammar can repeat a free name
                objects = [replace(each, unnamed=[], distinct=[]) for each in objects]
            return lark.rule(*(members.of(each, any_order) for each in objects))

        return arguments

    def read(self, reader: Reader, schema: Value, tail: str, sink: Sink) -> Parsing[None]:
        root = Place(frozenset([schema]))
        opening = "{"
        # Where a parameter's tag is just its name, the tail begins as one does.
        while not (tail and (yield from reader.starts_with([tail]))):
            if (yield from reader.skip([self.separator + self.before_key, self.before_key])) is None:
                break
            parts: list[str] = []
            if (after_key := (yield from reader.until(self._after_keys(), parts.append))) is None:
                return
            name = "".join(parts)
            sink(f"{opening}{quoted(name)}: ")
            opening = ", "
            padding, ending, spacing = self._ending(name)
            if not (yield from self._read_value(reader, root.member(name), after_key, padding, ending, sink)):
                return
            yield from reader.skip([spacing])
        if (yield from reader.starts_with([tail])):
            sink("{}" if opening == "{" else "}")

    def _after_keys(self) -> list[str]:
        return list(dict.fromkeys([self.after_key, *(text for _, text in self.typed)]))

    def _ending(self, name: str) -> tuple[str, str, str]:
        """The closing tag, and the white space on each side of it."""
        text = self.after_value.replace("{name}", name)
        return text.partition(text.strip())

    def _member(self, lark: Lark, values: ValueRules, root: Place, name: str | Regex, value: Value) -> str:
        padding, ending, spacing = self._ending(name if isinstance(name, str) else "")

        def opened(after_key: str, *bodies: str) -> str:
            if isinstance(name, str):
                key = literal(self.before_key + name + after_key)
            else:
                free = regex.both(name, FREE_NAME)
                key = lark.lexeme(regex.sequence(regex.text(self.before_key), free, regex.text(after_key)))
            return f"{key} {lark.rule(*bodies)} {literal(spacing)}"

        def bare(text: Regex) -> list[str]:
            return [] if text is regex.NO_TEXT else [lark.up_to(ending, text, padding)]

        def closed(rules: list[str]) -> list[str]:
            return [f"{rule} {literal(padding + ending)}" for rule in rules]

        if self.typed:
            ways = []
            for kind in (kind for kind in KINDS if kind in kinds_of(value)):
                bodies = bare(all_strings(value)) if kind == "string" else closed([values.of(_only(value, kind))])
                ways.append(opened(dict(self.typed).get(kind, self.after_key), *bodies))
            return lark.rule(*ways)

        place = root.member(name)
        if place.is_free:
            return opened(self.after_key, *bare(regex.ANY_TEXT))
        strings = place.strings(value, tuple(_BRACKETS[kind] for kind in _BRACKETS if kind in place.kinds))
        others = values.containers(value.arrays, value.objects)
        if strings is regex.NO_TEXT:  # or the lexer would take these numerals for the start of a string
            others += [number_rule(lark, each) for each in value.numbers if isinstance(each.text, str)]
        return opened(self.after_key, *bare(regex.either(strings, other_scalars(value))), *closed(others))

    def _read_value(
        self, reader: Reader, place: Place, after_key: str, padding: str, ending: str, sink: Sink
    ) -> Parsing[bool]:
        """Takes its ending too. False if it was cut off."""
        if self.typed and after_key == dict(self.typed).get("string", self.after_key):
            return (yield from read_raw_string(reader, ending, sink, padding))
        brackets = [bracket for kind, bracket in _BRACKETS.items() if kind in place.kinds]
        if not self.typed and not (yield from reader.starts_with(brackets)):
            return (yield from place.read_scalar(reader, ending, sink, padding))
        if not self.typed and place.is_free:  # no grammar has held it to a syntax
            if (text := (yield from reader.collect(ending))) is not None:
                sink(self._container_or_string(text.removesuffix(padding)))
            return text is not None
        yield from read_value(reader, self.notation, sink)
        return (yield from reader.collect(ending)) is not None

    def _container_or_string(self, text: str) -> str:
        reader = Reader()
        reader.text = text
        reader.ended = True
        parts: list[str] = []
        next(read_value(reader, self.notation, parts.append), None)
        try:
            return quoted(text) if reader.text else json.dumps(parse_json("".join(parts).encode()), ensure_ascii=False)
        except ValueError:
            return quoted(text)


def _only(value: Value, kind: str) -> Value:
    """Its alternatives of one kind, which is not strings."""
    return Value(
        constants=[each for each in value.constants if kind_of(each) == kind],
        numbers=value.numbers if kind == "number" else [],
        arrays=value.arrays if kind == "array" else [],
        objects=value.objects if kind == "object" else [],
    )
