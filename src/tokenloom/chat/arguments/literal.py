"""Arguments as one object: in JSON, or in a notation like it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.chat.arguments.syntax import inside_quotes, quoted
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.notation import JSON, PYTHON_WORDS, Notation
from tokenloom.grammar.schema.values import Value
from tokenloom.grammar.value_rules import ValueRules

_WORD = re.compile(r"[\w.+-]+")
_PLAIN = re.compile(r"""[^\\"'\n\t]+""")
_JSON_MARKS = {",": ", ", ":": ": ", " ": "", "\n": ""}


@dataclass(frozen=True)
class Literal:
    """`{"city": "Oslo"}`, or Gemma's `{city:<|"|>Oslo<|"|>}`."""

    notation: Notation = JSON

    @property
    def markers(self) -> tuple[str, ...]:
        return self.exits

    @property
    def exits(self) -> tuple[str, ...]:
        return (self.notation.quote,) if self.notation.quote else ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.notation.write(dict(arguments))

    def unwritable_names(self, schema: Value) -> list[str]:
        return []

    def rules(self, lark: Lark, any_order: bool) -> Callable[[Value], str]:
        # The templates that write bare keys also sort them, so their models do not keep to a schema's order.
        return ValueRules(lark, self.notation, any_order or bool(self.notation.quote)).of

    def read(self, reader: Reader, schema: Value, tail: str, sink: Sink) -> Parsing[None]:
        return read_value(reader, self.notation, sink)


def read_value(reader: Reader, notation: Notation, sink: Sink) -> Parsing[None]:
    """Passes on one value as JSON. A grammar has already seen to its syntax."""
    brackets: list[str] = []  # those that are open; a model may nest deeper than Python's stack goes
    is_at_key = False
    while (yield from reader.more()):
        first = reader.text[0]
        if notation.quote and (yield from reader.skip([notation.quote])):
            yield from read_raw_string(reader, notation.quote, sink)
        elif notation.quote and is_at_key and first != "}":
            if (key := (yield from reader.collect(":"))) is not None:
                sink(quoted(key) + ": ")
        elif first in "\"'":
            yield from _read_string(reader, sink)
        elif first in "{[":
            brackets.append(first)
            sink(reader.take(1))
        elif first in "]}":
            del brackets[-1:]
            sink(reader.take(1))
        elif first in _JSON_MARKS:
            sink(_JSON_MARKS[reader.take(1)])
        elif (word := (yield from _read_word(reader))) is not None:
            sink(json.dumps(PYTHON_WORDS[word]) if word in PYTHON_WORDS else word)
        else:
            return
        if not brackets:
            return
        is_at_key = brackets[-1] == "{" and first in "{,"


def read_raw_string(reader: Reader, ending: str, sink: Sink, padding: str = "") -> Parsing[bool]:
    """Passes on, as JSON, the text before an ending, less any padding there. False if it was cut off."""
    sink('"')
    found = yield from reader.until([padding + ending, ending], inside_quotes(sink), certain=True)
    if found is not None:
        sink('"')
    return found is not None


def _read_word(reader: Reader) -> Parsing[str | None]:
    """A number, or a word such as true. None if it was cut off."""
    while (word := _WORD.match(reader.text)) and word.end() == len(reader.text):
        if reader.ended:
            return None
        yield
    return word and reader.take(word.end())


def _read_string(reader: Reader, sink: Sink) -> Parsing[None]:
    quote = reader.take(1)
    sink('"')
    while (yield from reader.more()):
        if plain := _PLAIN.match(reader.text):
            sink(reader.take(plain.end()))
        elif (character := reader.take(1)) == quote:
            sink('"')
            return
        elif character != "\\":
            sink(quoted(character)[1:-1])
        elif (yield from reader.more()):
            letter = reader.take(1)
            sink(letter if letter == "'" else "\\" + letter)
