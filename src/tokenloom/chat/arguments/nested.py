"""Arguments as elements inside elements, at every depth."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.chat.arguments.bare_text import Place, other_scalars
from tokenloom.chat.arguments.syntax import quoted
from tokenloom.chat.arguments.tagged import FREE_NAME
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar import regex
from tokenloom.grammar.lark import Lark, literal
from tokenloom.grammar.member_rules import MemberRules
from tokenloom.grammar.notation import JSON, Notation
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema import reachable
from tokenloom.grammar.schema.shapes import Scalar
from tokenloom.grammar.schema.values import Value
from tokenloom.grammar.value_rules import item_rules, number_rule

_ITEM = "item"


@dataclass(frozen=True)
class Nested:
    """`§<tags>§<item>a§</item>§</tags>§`, where § is the `mark` that comes before every tag."""

    mark: str
    notation: Notation = JSON

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.mark,)

    @property
    def exits(self) -> tuple[str, ...]:
        return (self.mark,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._content(dict(arguments))

    def unwritable_names(self, schema: Value) -> list[str]:
        return [name for value in reachable(schema) for name in value.names() if ">" in name or name.startswith("/")]

    def rules(self, lark: Lark, any_order: bool) -> Callable[[Value], str]:
        return _Rules(lark, self.mark, any_order).of

    def read(self, reader: Reader, schema: Value, tail: str, sink: Sink) -> Parsing[None]:
        if (yield from reader.skip([self.mark])) is None:
            return
        open_elements = [_Container(Place(frozenset([schema])), "{}")]
        while (yield from reader.starts_with(["<"])):
            container = open_elements[-1]
            if (yield from reader.starts_with(["</"])):
                sink(container.brackets[1] if container.has_members else container.brackets)
                open_elements.pop()
                if not open_elements:
                    return
            else:
                if (tag := (yield from reader.collect(">"))) is None:
                    return
                place = container.begin_member(tag[1:], sink)
                if not (yield from reader.skip([self.mark])):
                    if not (yield from place.read_scalar(reader, self.mark, sink)):
                        return
                elif (yield from reader.starts_with(["</"])):
                    sink(_empty(place))
                else:
                    is_array = "array" in place.kinds and (yield from reader.starts_with([f"<{_ITEM}>"]))
                    open_elements.append(_Container(place, "[]" if is_array else "{}"))
                    continue
            yield from reader.collect(self.mark)  # the closing tag

    def _content(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return (value if isinstance(value, str) else json.dumps(value)) + self.mark
        members = value.items() if isinstance(value, dict) else [(_ITEM, item) for item in value]
        return self.mark + "".join(f"<{name}>{self._content(item)}</{name}>{self.mark}" for name, item in members)


@dataclass
class _Container:
    place: Place
    brackets: str
    has_members: bool = False

    def begin_member(self, name: str, sink: Sink) -> Place:
        sink(", " if self.has_members else self.brackets[0])
        self.has_members = True
        if self.brackets == "[]":
            return self.place.items()
        sink(f"{quoted(name)}: ")
        return self.place.member(name)


def _empty(place: Place) -> str:
    """What an element with nothing in it stands for."""
    if any(items.count.least == 0 for value in place.values for items in value.arrays) and not place.is_free:
        return "[]"
    if any(not each.required and each.count.least == 0 for each in place.objects) and not place.is_free:
        return "{}"
    return '""'


class _Rules:
    """Every content ends with the mark, as a lexeme that is lazy like that of the text which it may end."""

    def __init__(self, lark: Lark, mark: str, any_order: bool) -> None:
        self._lark = lark
        self._mark = mark
        self._any_order = any_order
        self._names: dict[tuple[Value, Place], str] = {}
        self._pending: list[tuple[Value, Place]] = []

    def of(self, schema: Value) -> str:
        name = self._content(schema, Place(frozenset([schema])))
        while self._pending:
            value, place = self._pending.pop()
            self._lark.define(self._names[value, place], *self._alternatives(value, place))
        return name

    def _content(self, value: Value, place: Place) -> str:
        if (value, place) not in self._names:
            self._names[value, place] = self._lark.new_name()
            self._pending.append((value, place))
        return self._names[value, place]

    def _alternatives(self, value: Value, place: Place) -> list[str]:
        lark = self._lark
        mark = lark.lazy(regex.text(self._mark))
        items = place.items()

        def item(child: Value) -> str:
            return self._element(_ITEM, self._content(child, items))

        def listed(constants: list[Scalar]) -> str:
            return item(Value(constants=constants))

        members = MemberRules(lark, partial(self._member, place), "")
        alternatives = [f"{mark} {item_rules(lark, each, item, listed, '')}" for each in value.arrays]
        alternatives += [f"{mark} {members.of(each, self._any_order)}" for each in value.objects]
        strings = regex.ANY_TEXT if place.is_free else place.strings(value)
        if strings is regex.NO_TEXT:
            alternatives += [
                f"{number_rule(lark, each)} {mark}" for each in value.numbers if isinstance(each.text, str)
            ]
        scalars = regex.either(strings, other_scalars(value))
        return alternatives + ([] if scalars is regex.NO_TEXT else [lark.up_to(self._mark, scalars)])

    def _member(self, place: Place, name: str | Regex, value: Value) -> str:
        return self._element(name, self._content(value, place.member(name)))

    def _element(self, name: str | Regex, content: str) -> str:
        if isinstance(name, str):
            return f"{literal(f'<{name}>')} {content} {literal(f'</{name}>{self._mark}')}"
        opening = regex.sequence(regex.text("<"), regex.both(name, FREE_NAME), regex.text(">"))
        closing = regex.sequence(regex.text("</"), FREE_NAME, regex.text(">" + self._mark))
        return f"{self._lark.lexeme(opening)} {content} {self._lark.lexeme(closing)}"
