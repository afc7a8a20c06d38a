"""From shapes to the graph of values, in which every alternative can be finished."""

import math
from dataclasses import replace
from functools import cache

from tokenloom.grammar import charset, regex
from tokenloom.grammar.budget import Budget, TooIntricate
from tokenloom.grammar.derivatives import Derivatives
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.assertions import INTEGER
from tokenloom.grammar.schema.document import Node
from tokenloom.grammar.schema.normal_form import NormalForm
from tokenloom.grammar.schema.numerals import UnwritableStep, numerals_for
from tokenloom.grammar.schema.shapes import (
    ANYTHING,
    EVERY_SHAPE,
    NOTHING,
    Array,
    Constant,
    Constants,
    Number,
    Object,
    Scalar,
    Shape,
    Span,
    String,
    Term,
    Unenforced,
    conjoin,
)
from tokenloom.grammar.schema.values import NUM_UNIQUE_BITS, Items, Members, Strings, Unnamed, Value

NUM_NAME_GROUPS = 32
_MOST_KINDS_OF_NAME = 32
_STEPS_FOR_A_STRING = 200_000
_STEPS_FOR_A_NAME = 10_000
_LARGEST_COUNT = (1 << 16) - 1  # of properties, which a grammar counts in so many bits


class ValueBuilder:
    """Equal shapes become one value."""

    def __init__(self, normal_form: NormalForm, budget: Budget) -> None:
        self._normal_form = normal_form
        self._budget = budget
        self._by_term: dict[Term, Value] = {}
        self._by_shapes: dict[tuple[Shape, ...], Value] = {}
        self._pending: list[tuple[Value, list[Shape]]] = []
        self._examples: dict[Regex, str | None] = {}

    def build(self, shapes: list[Shape]) -> Value:
        """The value has no alternatives if nothing finite fits."""
        root = self._value_for(shapes)
        for value, own in self._pending:  # the list grows meanwhile
            self._fill(value, own)
        values = [value for value, _ in reversed(self._pending)]
        self._measure(values)
        for value in values:
            _drop_dead_ends(value)
        return root

    def _value(self, term: Term) -> Value:
        self._budget.spend(1)
        if term not in self._by_term:
            self._by_term[term] = self._value_for(self._normal_form.shapes_of(term))
        return self._by_term[term]

    def _value_for(self, shapes: list[Shape]) -> Value:
        if any(isinstance(shape, Object) and shape.is_listed and not shape.is_stated for shape in shapes):
            # Whoever lists properties means an object, though without a `type` anything else would be valid too.
            shapes = [shape for shape in shapes if shape.is_stated or isinstance(shape, Object)]
        key = tuple(shapes)
        if key not in self._by_shapes:
            self._by_shapes[key] = Value(is_anything=key == EVERY_SHAPE)
            self._pending.append((self._by_shapes[key], shapes))
        return self._by_shapes[key]

    def _fill(self, value: Value, shapes: list[Shape]) -> None:
        for shape in shapes:
            self._budget.spend(4)
            if isinstance(shape, Array):
                value.arrays.append(self._items(shape))
            elif isinstance(shape, Object):
                value.objects.append(self._members(shape))
            else:
                value.unenforced += shape.unenforced
            if isinstance(shape, Constants):
                listed = [constant.value for constant in shape.values]
                whole = [each for each in listed if isinstance(each, float) and each.is_integer() and abs(each) < 1e15]
                value.constants += [*listed, *map(int, whole)]  # a model may write 1 for 1.0
            elif isinstance(shape, Number):
                self._add_number(value, shape)
            elif isinstance(shape, String):
                self._add_string(value, shape)

    def _add_number(self, value: Value, shape: Number) -> None:
        self._budget.spend(40)
        try:
            numerals = numerals_for(shape)
        except UnwritableStep:
            value.unenforced.append(_blame(shape, "multipleOf", "its multiples have too many digits"))
            numerals = numerals_for(replace(shape, step=INTEGER.step if shape.step and shape.step % 1 == 0 else None))
        if numerals is not None:
            value.numbers.append(numerals)

    def _add_string(self, value: Value, shape: String) -> None:
        if shape.text is not regex.ANY_TEXT:
            try:
                example = self._example(shape.text)
                if example is not None and len(example) not in shape.length:
                    example = self._example(regex.of_length(shape.text, shape.length.least, shape.length.most))
            except _NoExampleFound:
                value.unenforced.append(_blame(shape, "pattern", "it is too intricate"))
            else:
                if example is not None:
                    value.strings.append(Strings(shape.text, shape.length, example))
                return
        value.strings.append(Strings(regex.ANY_TEXT, shape.length, None))

    def _example(self, text: Regex, steps: int = _STEPS_FOR_A_STRING) -> str | None:
        if text not in self._examples:
            allowance = Budget(steps)
            try:
                self._examples[text] = Derivatives(allowance).example(text)
            except TooIntricate:
                raise _NoExampleFound from None
            finally:
                self._budget.spend((steps - allowance.steps_left) // 4)
        return self._examples[text]

    def _a_name(self, names: Regex) -> str | None:
        """Names of which none is found soon are not offered."""
        try:
            return self._example(names, _STEPS_FOR_A_NAME)
        except _NoExampleFound:
            return self._examples.setdefault(names, None)

    def _items(self, shape: Array) -> Items:
        count = shape.count
        prefix = [self._value(term) for term in shape.prefix[: count.most]]
        rest = self._value(shape.rest) if len(prefix) + 1 in Span(0, count.most) else None
        items = Items(prefix, rest, count, unenforced=shape.unenforced)
        if shape.unique_by is not None and 2 in Span(0, count.most):
            items.unique = None if prefix else self._listed(self._normal_form.shapes_of(shape.rest))
            if items.unique is None:
                reason = "only items from an enum or a short range of integers can be told apart"
                items.unenforced += (Unenforced(shape.unique_by, "uniqueItems", reason),)
        return items

    def _listed(self, shapes: list[Shape]) -> list[Scalar] | None:
        """All their values, if those are few or are listed."""
        found: dict[Constant, None] = {}
        for shape in shapes:
            if isinstance(shape, Constants):
                found |= dict.fromkeys(shape.values)
            elif isinstance(shape, Number) and shape.low and shape.high and shape.step and shape.step % 1 == 0:
                if shape.high.value - shape.low.value >= NUM_UNIQUE_BITS:
                    return None
                span = range(math.floor(shape.low.value), math.ceil(shape.high.value) + 1)
                found |= dict.fromkeys(Constant.of(number) for number in span if shape.admits(number))
            else:
                return None
        self._budget.spend(len(found))
        return [value for value, _ in found]

    def _members(self, shape: Object) -> Members:
        named = {name: self._value(term) for name, term in shape.properties if term != NOTHING}
        count = shape.count.within(Span(0, None if shape.count.most is None else _LARGEST_COUNT))
        members = Members(named, shape.required, [], [], count, shape.unenforced)
        if shape.is_closed and count.least <= len(named):
            return members
        members.unnamed = members.distinct = self._unnamed(shape)
        if count.least - len(shape.required) > 1:
            members.distinct = self._in_groups(members.unnamed)
        if members.unnamed and count.least > len(named) + len({each.group for each in members.distinct}):
            members.unenforced += (_blame(shape, "minProperties", "so many free names cannot be kept apart"),)
            members.count = Span(0, count.most)
        return members

    def _unnamed(self, shape: Object) -> list[Unnamed]:
        """Divides the free names by the rules that they match."""
        kinds: list[tuple[Regex, Term]] = [(regex.ANY_TEXT, ANYTHING)]
        for matched, more in shape.rules:
            halves = [(regex.both(names, matched), conjoin(term, more)) for names, term in kinds]
            halves += [(regex.both(names, regex.anything_but(matched)), term) for names, term in kinds]
            kinds = [(names, term) for names, term in halves if term != NOTHING and self._a_name(names) is not None]
            del kinds[_MOST_KINDS_OF_NAME:]
        if not kinds:
            return []
        self._budget.spend(sum(len(name) for name, _ in shape.properties) // 2)
        free = regex.anything_but(regex.one_of(name for name, _ in shape.properties))
        found = []
        for names, term in kinds:
            if (example := self._a_name(regex.both(names, free))) is not None:
                found.append(Unnamed(regex.both(names, free), self._value(term), example))
        return found

    def _in_groups(self, kinds: list[Unnamed]) -> list[Unnamed]:
        found = []
        for kind in kinds:
            for group, endings in enumerate(_name_groups()):
                names = regex.both(kind.names, endings)
                if (example := self._a_name(names)) is not None:
                    found.append(Unnamed(names, kind.value, example, group))
        return found

    def _measure(self, values: list[Value]) -> None:
        """A value is measured again whenever one of its children has shrunk."""
        parents: dict[Value, dict[Value, None]] = {value: {} for value in values}
        for value in values:
            for child in value.children():
                parents[child][value] = None
        stale = set(values)
        while stale:
            self._budget.spend(len(values) // 32)
            for value in values:
                if value in stale:
                    stale.remove(value)
                    self._budget.spend(1 + (len(value.children()) + len(value.constants)) // 8)
                    if value.measure():
                        stale.update(parents[value])


class _NoExampleFound(Exception):
    """The search for one has been given up."""


def _blame(shape: Shape, keyword: str, reason: str) -> Unenforced:
    return Unenforced(shape.source or Node(None), keyword, reason)


@cache
def _name_groups() -> list[Regex]:
    """Names, by their last character."""
    groups = [[(code, code) for code in range(group, 0x800, NUM_NAME_GROUPS)] for group in range(NUM_NAME_GROUPS)]
    groups[0].append((0x800, charset.EVERY[-1][1]))
    return [regex.sequence(regex.ANY_TEXT, regex.chars(charset.from_ranges(group))) for group in groups]


def _drop_dead_ends(value: Value) -> None:
    value.arrays = [items for items in value.arrays if items.size() < math.inf]
    for items in value.arrays:
        end = next((index for index, item in enumerate(items.prefix) if not item.is_possible), None)
        if end is not None or items.rest is None or not items.rest.is_possible:
            items.prefix = items.prefix[:end]
            items.rest = None
            items.count = items.count.within(Span(0, len(items.prefix)))
    value.objects = [members for members in value.objects if members.size() < math.inf]
    for members in value.objects:
        members.named = {name: child for name, child in members.named.items() if child.is_possible}
        members.unnamed = [each for each in members.unnamed if each.value.is_possible]
        members.distinct = [each for each in members.distinct if each.value.is_possible]
