"""What every way of writing arguments provides."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.notation import Notation
from tokenloom.grammar.schema.values import Value


class ArgumentSyntax(Protocol):
    """Whatever its grammar allows, `read` turns into JSON that fits the schema."""

    @property
    def notation(self) -> Notation:
        """Of the values that are not written as bare text."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Its fixed texts. A special token in one has to reach the parser."""

    @property
    def exits(self) -> tuple[str, ...]:
        """The texts that end a string which has no quotes."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        """As the model would."""

    def unwritable_names(self, schema: Value) -> list[str]:
        """The parameters whose names hold the text that would end them. `rules` takes no schema that has any."""

    def rules(self, lark: Lark, any_order: bool) -> Callable[[Value], str]:
        """A function that gives the grammar for a tool's schema, all of whose values are objects."""

    def read(self, reader: Reader, schema: Value, tail: str, sink: Sink) -> Parsing[None]:
        """Passes on the JSON as soon as it is known. `tail` is the text that follows the arguments; it is not taken."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def inside_quotes(sink: Sink) -> Sink:
    """A sink for the pieces of a string that is being written as JSON."""
    return lambda text: sink(quoted(text)[1:-1])
