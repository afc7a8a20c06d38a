"""The ways in which a shape's values can surely break a schema's own keywords. `not`, `oneOf` and `if` need them."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.schema.assertions import Assertions
from tokenloom.grammar.schema.document import Node
from tokenloom.grammar.schema.keywords import Keywords
from tokenloom.grammar.schema.shapes import (
    NOTHING,
    TYPE_OF,
    Array,
    Bound,
    Constant,
    Constants,
    Number,
    Object,
    Shape,
    String,
    Term,
    conjoin,
    exact,
)


class Cost(enum.IntEnum):
    """How much of a shape a way gives up. It only guides the choice: every way is sound."""

    NOTHING = 0
    SOME_VALUES = 1
    SENSE = 2  # it adds a property that the shape's schema never spoke of, only so that it can be wrong


class Way(NamedTuple):
    """Its shapes are made only if it is chosen."""

    cost: Cost
    shapes: Callable[[], list[Shape]]


def way_to(shapes: list[Shape], cost: Cost = Cost.SOME_VALUES) -> Way:
    return Way(cost, lambda: shapes)


class Violations:
    """`is_empty` may say no for a term that has no value."""

    def __init__(self, assertions: Assertions, budget: Budget, is_empty: Callable[[Term], bool]) -> None:
        self._assertions = assertions
        self._budget = budget
        self._is_empty = is_empty

    def ways(self, shape: Shape, keywords: Keywords) -> Iterator[Way]:
        """The cheapest to find come first."""
        self._budget.spend(2)
        if isinstance(shape, Constants):
            yield from self._constants(shape, keywords)
            return
        types = keywords.types
        if types is not None and TYPE_OF[type(shape)] not in types:
            if isinstance(shape, Number) and "integer" in types:
                yield _narrowed(shape, replace(shape, is_fractional=True))
            else:
                yield way_to([shape], Cost.NOTHING)
        for values in keywords.enums:
            yield self._without(shape, values)
        match shape:
            case Number():
                yield from (_narrowed(shape, shape.within(other)) for other in _numbers_outside(keywords.number))
            case String():
                yield from (_narrowed(shape, shape.within(other)) for other in _strings_outside(keywords))
            case Array():
                yield from self._array(shape, keywords)
            case Object():
                yield from self._object(shape, keywords)

    def _constants(self, shape: Constants, keywords: Keywords) -> Iterator[Way]:
        self._budget.spend(len(shape.values) // 2)
        outside = [*_numbers_outside(keywords.number), *_strings_outside(keywords)]
        breaking = set(self._assertions.admitted(outside, shape.values)) if outside else set()
        kept = tuple(
            value
            for value in shape.values
            if value in breaking
            or (keywords.types is not None and not value.types & keywords.types)
            or any(value not in values for values in keywords.enums)
        )
        yield _narrowed(shape, replace(shape, values=kept))

    def _without(self, shape: Shape, values: dict[Constant, None]) -> Way:
        inside = [constant.value for constant in self._assertions.admitted([shape], values)]
        if not inside:
            return way_to([shape], Cost.NOTHING)
        if isinstance(shape, String):
            self._budget.spend(sum(len(str(text)) for text in inside))
            return way_to([shape.within(String(text=regex.anything_but(regex.one_of(map(str, inside)))))])
        assert isinstance(shape, Number), "no other shape has scalars"
        points = [Bound(exact(number), True) for number in sorted(n for n in inside if isinstance(n, int | float))]
        gaps = zip([None, *points], [*points, None], strict=True)
        return way_to([shape.within(Number(low=low, high=high)) for low, high in gaps])

    def _array(self, shape: Array, keywords: Keywords) -> Iterator[Way]:
        for span in keywords.num_items.outside():
            yield _narrowed(shape, replace(shape, count=shape.count.within(span)))
        for index, node in enumerate([*keywords.prefix_items, keywords.items]):
            wrong = self._assertions.term(node, holds=False)
            cost = self._cost(shape.item(index), node, is_there=index < shape.count.least)
            if cost is not None:
                yield way_to([shape.with_item(index, wrong)], cost)
        if keywords.contains is not None and keywords.num_contained.least:
            wrong = self._assertions.term(keywords.contains, holds=False)
            prefix = tuple(conjoin(term, wrong) for term in shape.prefix)
            yield way_to([replace(shape, prefix=prefix, rest=conjoin(shape.rest, wrong))])

    def _object(self, shape: Object, keywords: Keywords) -> Iterator[Way]:
        self._budget.spend(len(shape.properties) // 4 + len(keywords.required) + len(keywords.properties))
        named = dict(shape.properties)

        def changed(name: str, term: Term, is_required: bool) -> list[Shape]:
            return [self._assertions.with_property(shape, name, term, is_required)]

        for name in keywords.required:
            if name not in shape.required:
                is_absent = named[name] == NOTHING if name in named else shape.is_closed
                yield Way(Cost.NOTHING if is_absent else Cost.SOME_VALUES, partial(changed, name, NOTHING, False))
        for span in keywords.num_properties.outside():
            yield _narrowed(shape, replace(shape, count=shape.count.within(span)))
        for name in dict.fromkeys([*named, *keywords.properties]):
            term = named[name] if name in named else self._assertions.term_of_unnamed(shape, name)
            for node in self._schemas_for(name, keywords):
                cost = self._cost(term, node, is_there=name in shape.required)
                if cost is not None:
                    wrong = self._assertions.term(node, holds=False)
                    is_stranger = name not in named and shape.is_listed
                    yield Way(Cost.SENSE if is_stranger else cost, partial(changed, name, wrong, True))

    def _schemas_for(self, name: str, keywords: Keywords) -> list[Node | None]:
        """Those that every validator applies to this property."""
        matches = self._assertions.matches
        nodes: list[Node | None] = [
            node for pattern, node in keywords.pattern_properties if matches(pattern.surely, name)
        ]
        if name in keywords.properties:
            return [keywords.properties[name], *nodes]
        is_unread = any(each.keyword in ("properties", "patternProperties") for each in keywords.unenforced)
        if is_unread or any(matches(pattern.possibly, name) for pattern, _ in keywords.pattern_properties):
            return nodes
        return [keywords.additional_properties]

    def _cost(self, term: Term, node: Node | None, is_there: bool) -> Cost | None:
        """Of making a member that fits the term break this schema. None if it cannot."""
        if self._is_empty(conjoin(term, self._assertions.term(node, holds=False))):
            return None
        is_apart = is_there and self._is_empty(conjoin(term, self._assertions.term(node)))
        return Cost.NOTHING if is_apart else Cost.SOME_VALUES


def has_unbreakable(keywords: Keywords) -> bool:
    """Whether a value might break it in a way that we do not find."""
    return bool(
        any(not each.is_remark for each in keywords.unenforced)
        or keywords.format
        or keywords.number.step
        or keywords.unique_items
        or keywords.property_names
        or keywords.dependencies
        or keywords.condition
        or keywords.unevaluated_items
        or keywords.unevaluated_properties
    )


def _narrowed(shape: Shape, narrower: Shape) -> Way:
    return way_to([narrower], Cost.NOTHING if narrower == shape else Cost.SOME_VALUES)


def _numbers_outside(number: Number) -> list[Number]:
    below = [Number(high=number.low.flipped())] if number.low else []
    return below + ([Number(low=number.high.flipped())] if number.high else [])


def _strings_outside(keywords: Keywords) -> list[String]:
    strings = [String(length=span) for span in keywords.length.outside()]
    if keywords.pattern is not None:
        strings.append(String(text=regex.anything_but(keywords.pattern.possibly), source=keywords.node))
    return strings
