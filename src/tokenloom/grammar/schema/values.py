"""A schema as it is written out: a graph of values, which has cycles where the schema recurses."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.numerals import Numerals
from tokenloom.grammar.schema.shapes import Scalar, Span, Unenforced

NUM_UNIQUE_BITS = 64  # a rule's parameter has this many


@dataclass(frozen=True)
class Strings:
    """`text` describes the decoded string. `example` is None if any string of the right length will do."""

    text: Regex
    length: Span
    example: str | None


@dataclass(eq=False)
class Items:
    """A kind of array. If it has `unique` items, it has no others."""

    prefix: "list[Value]"
    rest: "Value | None"
    count: Span
    unique: list[Scalar] | None = None
    unenforced: tuple[Unenforced, ...] = ()

    def needed(self) -> "list[tuple[Value | None, int]]":
        """The items of the smallest one, and how often each comes."""
        num_more = self.count.least - len(self.prefix)
        first: list[tuple[Value | None, int]] = [(item, 1) for item in self.prefix[: self.count.least]]
        return [*first, (self.rest, num_more)] if num_more > 0 else first

    def size(self) -> float:
        if self.unique is not None and self.count.least > min(len(self.unique), NUM_UNIQUE_BITS):
            return math.inf
        return 2 + sum((item.size + 2 if item else math.inf) * times for item, times in self.needed())

    def smallest(self) -> list[Any]:
        if self.unique is not None:
            return sorted(self.unique[:NUM_UNIQUE_BITS], key=_length)[: self.count.least]
        return [each for item, times in self.needed() if item for each in [item.smallest()] * times]


class Unnamed(NamedTuple):
    """Properties that go by a rule. Those of different `group`s have different names."""

    names: Regex
    value: "Value"
    example: str
    group: int = 0


@dataclass(eq=False)
class Members:
    """A kind of object. A grammar cannot see that two free names differ, so only `distinct` count to the minimum."""

    named: "dict[str, Value]"
    required: frozenset[str]
    unnamed: list[Unnamed]
    distinct: list[Unnamed]
    count: Span
    unenforced: tuple[Unenforced, ...] = ()

    def needed(self) -> "dict[str, Value]":
        """The properties of the smallest one, in order. They are too few if it has no value."""
        num_more = self.count.least - len(self.required)
        if num_more <= 0:
            return {name: value for name, value in self.named.items() if name in self.required}
        by_group = {each.group: each for each in sorted(self.distinct, key=lambda each: -each.value.size)}
        offered = self.named | {each.example: each.value for each in by_group.values()}
        optional = sorted((n for n in offered if n not in self.required), key=lambda n: len(n) + offered[n].size)
        chosen = self.required.union(optional[:num_more])
        return {name: value for name, value in offered.items() if name in chosen}

    def size(self) -> float:
        needed = self.needed()
        if len(needed) not in self.count:
            return math.inf
        return 2 + sum(len(name) + 6 + value.size for name, value in needed.items())

    def smallest(self) -> dict[str, Any]:
        return {name: value.smallest() for name, value in self.needed().items()}


@dataclass(eq=False)
class Value:
    """The alternatives at one place. `size` is about the characters in the smallest, and infinite if there is none."""

    constants: list[Scalar] = field(default_factory=list)
    numbers: list[Numerals] = field(default_factory=list)
    strings: list[Strings] = field(default_factory=list)
    arrays: list[Items] = field(default_factory=list)
    objects: list[Members] = field(default_factory=list)
    is_anything: bool = False
    unenforced: list[Unenforced] = field(default_factory=list)  # of its scalars
    size: float = math.inf
    _best: Scalar | Strings | Items | Members = None

    @property
    def is_possible(self) -> bool:
        return self.size < math.inf

    def names(self) -> list[str]:
        """Of its objects' properties."""
        return [name for members in self.objects for name in members.named]

    def children(self) -> "list[Value]":
        found = [item for array in self.arrays for item in (*array.prefix, array.rest) if item is not None]
        for members in self.objects:
            found += [*members.named.values(), *(each.value for each in members.unnamed)]
        return found

    def measure(self) -> bool:
        """Finds its smallest alternative from its children's sizes so far. True if that is smaller than before."""
        before = self.size
        scalars = [*self.constants, *(number.smallest for number in self.numbers)]
        options: list[tuple[float, Scalar | Strings | Items | Members]] = [(_length(each), each) for each in scalars]
        options += [(2 + (len(each.example) if each.example else each.length.least), each) for each in self.strings]
        containers: list[Items | Members] = [*self.arrays, *self.objects]
        options += [(each.size(), each) for each in containers]
        for size, option in options:
            if size < self.size:
                self.size = size
                self._best = option
        return self.size < before

    def smallest(self) -> Any:
        """A valid value, as `json.loads` would give it. Look at `size` first, since it may be vast."""
        best = self._best
        if isinstance(best, Strings):
            return "a" * best.length.least if best.example is None else best.example
        return best.smallest() if isinstance(best, Items | Members) else best


def _length(scalar: Scalar) -> int:
    return len(scalar) + 2 if isinstance(scalar, str) else len(json.dumps(scalar))
