"""The normal form of a schema: a list of shapes, each of one JSON type and with no branches.

What a shape asks of its items or properties is a *term*: schemas that they have to fit, and others that they must not.
A term is worked out only when it is needed, which is how recursion stays finite.
"""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import ClassVar, NamedTuple

from tokenloom.grammar import regex
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.document import Node

Scalar = str | int | float | bool | None


class Condition(NamedTuple):
    """That a value fits a schema, or that it does not."""

    node: Node
    holds: bool = True


Term = tuple[Condition, ...]
ANYTHING: Term = ()
NOTHING: Term = (Condition(Node(False)),)


def conjoin(first: Term, second: Term) -> Term:
    return NOTHING if NOTHING in (first, second) else tuple(dict.fromkeys(first + second))


class Unenforced(NamedTuple):
    """A keyword that a shape's values may break. A remark asserts nothing, so a strict schema may have it."""

    node: Node
    keyword: str  # empty if the node itself is at fault
    reason: str
    is_remark: bool = False


class Constant(NamedTuple):
    """A scalar under JSON's equality, in which 1 is 1.0 but is not true."""

    value: Scalar
    is_boolean: bool

    @classmethod
    def of(cls, value: Scalar) -> "Constant":
        return cls(value, isinstance(value, bool))

    @property
    def types(self) -> set[str]:
        if isinstance(self.value, str):
            return {"string"}
        if self.value is None or self.is_boolean:
            return {"boolean" if self.is_boolean else "null"}
        return {"number", "integer"} if self.value == int(self.value) else {"number"}


@dataclass(frozen=True)
class Span:
    """Bounds on a count."""

    LARGEST: ClassVar[int] = 1 << 28  # more characters than any answer has, so a higher bound says nothing

    least: int = 0
    most: int | None = None

    def __contains__(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    @property
    def is_empty(self) -> bool:
        return self.least not in self

    def within(self, other: "Span") -> "Span":
        limits = [most for most in (self.most, other.most) if most is not None and most <= self.LARGEST]
        return Span(max(self.least, other.least), min(limits, default=None))

    def outside(self) -> "list[Span]":
        below = [Span(0, self.least - 1)] if self.least else []
        return below + ([Span(self.most + 1)] if self.most is not None and self.most < self.LARGEST else [])


class Bound(NamedTuple):
    """One end of a range of numbers."""

    value: Fraction
    is_exclusive: bool = False

    def flipped(self) -> "Bound":
        """The same place, as an end of the range on its other side."""
        return Bound(self.value, not self.is_exclusive)


def exact(number: float) -> Fraction:
    """The number as its author wrote it: 0.1 is a tenth, not the nearest binary fraction."""
    return Fraction(repr(number)) if isinstance(number, float) and abs(number) < 2**53 else Fraction(number)


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A set of values."""

    is_stated: bool = False  # a schema has named this type, where it might only have failed to rule it out
    unenforced: tuple[Unenforced, ...] = ()
    evaluated_by: tuple[Node, ...] | None = None  # the schemas applied so far, while `unevaluated...` waits for them
    source: Node | None = field(default=None, compare=False)  # the schema to blame if it cannot be written


@dataclass(frozen=True, kw_only=True)
class Constants(Shape):
    """Listed scalars, of any types."""

    values: tuple[Constant, ...]


@dataclass(frozen=True, kw_only=True)
class Number(Shape):
    """An integer is a number whose step is 1."""

    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    is_fractional: bool = False  # it is never an integer

    @property
    def is_free(self) -> bool:
        return self.low is None and self.high is None and self.step is None and not self.is_fractional

    @property
    def is_empty(self) -> bool:
        if self.is_fractional and self.step is not None:  # such numbers may exist, but we cannot write them
            return True
        if self.low is None or self.high is None:
            return False
        is_open = self.low.is_exclusive or self.high.is_exclusive
        return self.low.value > self.high.value or (is_open and self.low.value == self.high.value)

    def within(self, other: "Number") -> "Number":
        steps = [step for step in (self.step, other.step) if step is not None]
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)) or 1)
        return replace(
            self,
            low=max(filter(None, (self.low, other.low)), default=None),
            high=min(filter(None, (self.high, other.high)), key=Bound.flipped, default=None),
            step=step if steps else None,
            is_fractional=self.is_fractional or other.is_fractional,
            source=other.source or self.source,
        )

    def admits(self, number: float) -> bool:
        value = exact(number)
        if self.is_fractional and value.denominator == 1:
            return False
        point = Number(low=Bound(value), high=Bound(value))
        return not self.within(point).is_empty and (self.step is None or value % self.step == 0)


@dataclass(frozen=True, kw_only=True)
class String(Shape):
    """`text` describes the decoded string."""

    text: Regex = regex.ANY_TEXT
    length: Span = Span()

    @property
    def is_empty(self) -> bool:
        return self.text is regex.NO_TEXT or self.length.within(Span(self.text.min_length)).is_empty

    def within(self, other: "String") -> "String":
        source = self.source if other.text is regex.ANY_TEXT else other.source
        text = regex.both(self.text, other.text)
        return replace(self, text=text, length=self.length.within(other.length), source=source)


@dataclass(frozen=True, kw_only=True)
class Array(Shape):
    """Each term is all that is asked of its place."""

    prefix: tuple[Term, ...] = ()
    rest: Term = ANYTHING
    count: Span = Span()
    unique_by: Node | None = None  # the schema that has `uniqueItems`

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def with_item(self, index: int, term: Term) -> "Array":
        """The item has to be there, and to fit this too."""
        prefix = [self.item(place) for place in range(max(len(self.prefix), index + 1))]
        prefix[index] = conjoin(prefix[index], term)
        return replace(self, prefix=tuple(prefix), count=self.count.within(Span(index + 1)))


@dataclass(frozen=True, kw_only=True)
class Object(Shape):
    """A named property's term is all that is asked of it. Any other obeys each rule whose regex matches its name."""

    properties: tuple[tuple[str, Term], ...] = ()
    rules: tuple[tuple[Regex, Term], ...] = ()
    required: frozenset[str] = frozenset()
    count: Span = Span()
    is_listed: bool = False  # a schema has listed its properties
    wants_others: bool = False  # and one has asked for more than those

    @property
    def is_closed(self) -> bool:
        return self.is_listed and not self.wants_others


EVERY_SHAPE: tuple[Shape, ...] = (
    Constants(values=tuple(map(Constant.of, (None, True, False)))),
    Number(),
    String(),
    Array(),
    Object(),
)
TYPE_OF: dict[type[Shape], str] = {Number: "number", String: "string", Array: "array", Object: "object"}


def simplified(shapes: list[Shape]) -> list[Shape]:
    """The same values, with equal shapes dropped and constants put together."""
    constants: dict[Constants, dict[Constant, None]] = {}
    others = []
    for shape in shapes:
        if isinstance(shape, Constants):
            constants.setdefault(replace(shape, values=()), {}).update(dict.fromkeys(shape.values))
        else:
            others.append(shape)
    joined = [replace(shape, values=tuple(values)) for shape, values in constants.items() if values]
    return [*joined, *dict.fromkeys(others)]
