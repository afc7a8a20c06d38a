"""Values that are written with no quotes, so that only the schema can say whether 3 is a number or a string."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenloom.chat.arguments.literal import read_raw_string
from tokenloom.chat.arguments.syntax import quoted
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.grammar import regex
from tokenloom.grammar.notation import PYTHON_WORDS, Notation
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.numerals import FINITE_NUMERAL
from tokenloom.grammar.schema.values import Members, Value
from tokenloom.grammar.value_rules import raw_text

WORDS = Notation(is_python=True)  # many templates print true as True
_WORDS = {"true": True, "false": False, "null": None} | PYTHON_WORDS
_NUMERAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?")
_SCALAR = re.compile(r"[\w.+-]*")
_MAY_BECOME_A_SCALAR = re.compile(r"[-+.0-9eE]{1,64}|[A-Za-z]{0,5}")


def kind_of(value: Any) -> str:
    """JSON's name for its type."""
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def kinds_of(value: Value) -> set[str]:
    options = {"number": value.numbers, "string": value.strings, "array": value.arrays, "object": value.objects}
    return {kind for kind, some in options.items() if some} | set(map(kind_of, value.constants))


@dataclass(frozen=True)
class Place:
    """All the values that may stand at one place in the arguments: several, if the schema has branches above it.

    Unless an enum lists it, text there is read as a number, a word or a container if one of them allows that kind.
    So that this never makes a valid string into something invalid, such strings are not offered.
    """

    values: frozenset[Value]

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for value in self.values for kind in kinds_of(value))

    @property
    def is_free(self) -> bool:
        """Whether anything is valid there, however it is read."""
        return all(value.is_anything for value in self.values)

    @cached_property
    def objects(self) -> list[Members]:
        return [members for value in self.values for members in value.objects]

    def member(self, name: str | Regex) -> "Place":
        """Under a name; or under any free one, which another branch may have named."""
        found: set[Value] = set()
        for members in self.objects:
            if name in members.named:
                found.add(members.named[str(name)])
                continue
            found.update(each.value for each in members.unnamed)
            if not isinstance(name, str) and len(self.objects) > 1:
                found.update(members.named.values())
        return Place(frozenset(found))

    def items(self) -> "Place":
        arrays = [items for value in self.values for items in value.arrays]
        return Place(frozenset(item for items in arrays for item in (*items.prefix, items.rest) if item is not None))

    def strings(self, value: Value, openings: tuple[str, ...] = ()) -> Regex:
        """A value's strings that will be read as strings. One that begins with any of `openings` will not."""
        others = [regex.sequence(regex.text(opening), regex.ANY_TEXT) for opening in openings]
        others.append(regex.one_of(word for word, meaning in _WORDS.items() if kind_of(meaning) in self.kinds))
        if "number" in self.kinds:
            others.append(FINITE_NUMERAL)
        unlisted = regex.both(regex.either(*map(raw_text, value.strings)), regex.anything_but(regex.either(*others)))
        return regex.either(regex.one_of(text for text in _listed(value) if not text.startswith(openings)), unlisted)

    def to_json(self, text: str) -> str:
        """Of a whole scalar."""
        if any(text in _listed(value) for value in self.values):
            return quoted(text)
        if text in _WORDS and kind_of(_WORDS[text]) in self.kinds:
            return json.dumps(_WORDS[text])
        is_number = "number" in self.kinds and ("string" not in self.kinds or _NUMERAL.fullmatch(text))
        return text if is_number else quoted(text)

    def read_scalar(self, reader: Reader, ending: str, sink: Sink, padding: str = "") -> Parsing[bool]:
        """Takes its ending too. A string is passed on from the moment that it can be nothing else."""
        scalar = _MAY_BECOME_A_SCALAR if "string" in self.kinds else _SCALAR
        while self.kinds != {"string"}:
            word = scalar.match(reader.text)
            size = word.end() if word else 0
            rest = reader.text[size:]
            for marker in (padding + ending, ending):
                if rest.startswith(marker):
                    sink(self.to_json(reader.take(size + len(marker))[:size]))
                    return True
            if not (padding + ending).startswith(rest) and not ending.startswith(rest):
                break
            if reader.ended:
                return False
            yield
        return (yield from read_raw_string(reader, ending, sink, padding))


def all_strings(value: Value) -> Regex:
    return regex.either(regex.one_of(_listed(value)), *map(raw_text, value.strings))


def other_scalars(value: Value) -> Regex:
    """Its words and numbers. Of those that only llguidance can check, it has just the smallest."""
    listed = [each for each in value.constants if not isinstance(each, str)]
    listed += [each.smallest for each in value.numbers if isinstance(each.text, str)]
    ranges = (each.text for each in value.numbers if isinstance(each.text, Regex))
    return regex.either(regex.one_of(text for each in listed for text in WORDS.spellings(each)), *ranges)


def _listed(value: Value) -> list[str]:
    return [each for each in value.constants if isinstance(each, str)]
