"""Narrows a shape by the keywords that leave no choice to make."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from fractions import Fraction

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.derivatives import Derivatives
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.document import Node
from tokenloom.grammar.schema.keywords import KeywordReader, Keywords, SpelledConstant
from tokenloom.grammar.schema.shapes import (
    ANYTHING,
    NOTHING,
    TYPE_OF,
    Array,
    Condition,
    Constant,
    Constants,
    Number,
    Object,
    Shape,
    Span,
    String,
    Term,
    Unenforced,
    conjoin,
)

INTEGER = Number(step=Fraction(1))
_MOST_HOPS = 16


class Assertions:
    """`shapes_of` works out a term, which `propertyNames` needs at once."""

    def __init__(self, reader: KeywordReader, budget: Budget, shapes_of: Callable[[Term], list[Shape]]) -> None:
        self._reader = reader
        self._budget = budget
        self._derivatives = Derivatives(budget)
        self._shapes_of = shapes_of

    def term(self, node: Node | None, holds: bool = True) -> Term:
        """A bare reference is replaced by its target, so that all uses of a definition are one term."""
        for _ in range(_MOST_HOPS):
            if node is None or not isinstance(node.raw, dict) or "$ref" not in node.raw:
                break
            keywords = self._reader.read(node)
            if keywords.num_read != 1 or not keywords.references:
                break
            node = keywords.references[0]
        if node is None or node.raw is True or node.raw == {}:
            return ANYTHING if holds else NOTHING
        if node.raw is False:
            return NOTHING if holds else ANYTHING
        return (Condition(node, holds),)

    def narrow(self, shape: Shape, keywords: Keywords) -> Shape | None:
        """None if plainly no value is left."""
        self._budget.spend(2)
        narrowed = self._by_type(shape, keywords)
        for enum in keywords.enums if narrowed else ():
            narrowed = narrowed and self._by_enum(narrowed, enum)
        match narrowed:
            case Constants() if keywords.number != Number() or keywords.string != String():
                kinds = (keywords.number, keywords.string)
                others = (value for value in narrowed.values if value.types <= {"null", "boolean"})
                kept = {*others, *self.admitted(kinds, narrowed.values)}
                narrowed = replace(narrowed, values=tuple(value for value in narrowed.values if value in kept))
            case Number():
                narrowed = narrowed.within(keywords.number)
            case String():
                narrowed = narrowed.within(keywords.string)
            case Array():
                narrowed = self._array(narrowed, keywords)
            case Object():
                narrowed = self._object(narrowed, keywords)
        if narrowed is None or is_plainly_empty(narrowed):
            return None
        if narrowed.evaluated_by is not None and not isinstance(keywords.node.raw, SpelledConstant):
            narrowed = replace(narrowed, evaluated_by=(*narrowed.evaluated_by, keywords.node))
        return with_unenforced(narrowed, keywords.unenforced)

    def admitted(self, shapes: Iterable[Shape], values: Iterable[Constant]) -> list[Constant]:
        """The values that are in one of these shapes."""
        shapes = list(shapes)
        return [value for value in values if any(self._admits(shape, value) for shape in shapes)]

    def matches(self, names: Regex, name: str) -> bool:
        return self._derivatives.matches(names, name)

    def term_of_unnamed(self, shape: Object, name: str) -> Term:
        """What the shape's rules ask of a property that it does not name."""
        term = ANYTHING
        for names, more in shape.rules:
            if self.matches(names, name):
                term = conjoin(term, more)
        return term

    def with_property(self, shape: Object, name: str, term: Term, is_required: bool) -> Object:
        self._budget.spend(1 + len(shape.properties) // 8)
        properties = dict(shape.properties)
        before = properties[name] if name in properties else self.term_of_unnamed(shape, name)
        properties[name] = conjoin(before, term)
        required = shape.required | {name} if is_required else shape.required
        return replace(shape, properties=tuple(properties.items()), required=required)

    def with_rule(self, shape: Object, names: Regex, term: Term, but: Iterable[str] = ()) -> Object:
        """Every property whose name matches has to fit the term, but for these, which the shape has to name."""
        if term == ANYTHING:
            return shape
        exempt = set(but)
        self._budget.spend(1 + len(shape.properties) // 4)
        properties = tuple(
            (name, conjoin(own, term) if name not in exempt and self.matches(names, name) else own)
            for name, own in shape.properties
        )
        return replace(shape, properties=properties, rules=(*shape.rules, (names, term)))

    def _admits(self, shape: Shape, constant: Constant) -> bool:
        value = constant.value
        self._budget.spend(1)
        if isinstance(value, str):
            return isinstance(shape, String) and len(value) in shape.length and self.matches(shape.text, value)
        if value is None or constant.is_boolean or not isinstance(shape, Number):
            return False
        return shape.is_free or shape.admits(value)

    def _by_type(self, shape: Shape, keywords: Keywords) -> Shape | None:
        types = keywords.types
        if types is None:
            return shape
        if isinstance(shape, Constants):
            self._budget.spend(len(shape.values) // 2)
            return replace(shape, values=tuple(value for value in shape.values if value.types & types), is_stated=True)
        if TYPE_OF[type(shape)] in types:
            return replace(shape, is_stated=True)
        if isinstance(shape, Number) and "integer" in types:
            return replace(shape.within(INTEGER), is_stated=True)
        return None

    def _by_enum(self, shape: Shape, enum: dict[Constant, None]) -> Shape | None:
        if isinstance(shape, Constants):
            self._budget.spend(len(shape.values) // 8)
            values = [value for value in shape.values if value in enum]
        else:
            values = self.admitted([shape], enum) if isinstance(shape, Number | String) else []
        return Constants(values=tuple(values), is_stated=True, unenforced=shape.unenforced) if values else None

    def _array(self, shape: Array, keywords: Keywords) -> Array:
        own = [self.term(node) for node in keywords.prefix_items]
        rest = self.term(keywords.items)
        own += [rest] * (len(shape.prefix) - len(own))
        self._budget.spend(len(own))
        return replace(
            shape,
            prefix=tuple(conjoin(shape.item(index), term) for index, term in enumerate(own)),
            rest=conjoin(shape.rest, rest),
            count=shape.count.within(keywords.num_items),
            unique_by=keywords.node if keywords.unique_items else shape.unique_by,
        )

    def _object(self, shape: Object, keywords: Keywords) -> Object:
        self._budget.spend(len(shape.properties) // 4 + len(keywords.properties) + len(keywords.required))
        properties = dict(shape.properties)
        for name in (*keywords.properties, *keywords.required):
            if name not in properties:
                properties[name] = self.term_of_unnamed(shape, name)
        for name, node in keywords.properties.items():
            properties[name] = conjoin(properties[name], self.term(node))
        asks_for_others = keywords.additional_properties is not None and keywords.additional_properties.raw is not False
        shape = replace(
            shape,
            properties=tuple(properties.items()),
            required=shape.required.union(keywords.required),
            count=shape.count.within(keywords.num_properties),
            is_listed=shape.is_listed or bool(keywords.properties),
            wants_others=shape.wants_others or asks_for_others or bool(keywords.pattern_properties),
            source=keywords.node if keywords.num_properties.least else shape.source,
        )
        for pattern, node in keywords.pattern_properties:
            shape = self.with_rule(shape, pattern.possibly, self.term(node))
        unmatched = regex.anything_but(regex.either(*(pattern.surely for pattern, _ in keywords.pattern_properties)))
        if any(each.keyword == "patternProperties" for each in keywords.unenforced):  # so we cannot tell which are left
            shape = replace(shape, wants_others=True)
        else:
            shape = self.with_rule(shape, unmatched, self.term(keywords.additional_properties), but=keywords.properties)
        return shape if keywords.property_names is None else self._by_names(shape, keywords.property_names)

    def _by_names(self, shape: Object, node: Node) -> Object:
        allowed = []
        for each in self._shapes_of(self.term(node)):
            if isinstance(each, String):
                allowed.append(regex.of_length(each.text, each.length.least, each.length.most))
            elif isinstance(each, Constants):
                names = [constant.value for constant in each.values if isinstance(constant.value, str)]
                self._budget.spend(sum(map(len, names)))
                allowed.append(regex.one_of(names))
                for name in names if not shape.is_listed else ():  # once named, each can come only once
                    shape = self.with_property(shape, name, ANYTHING, is_required=False)
            shape = replace(shape, unenforced=shape.unenforced + each.unenforced)
        return self.with_rule(shape, regex.anything_but(regex.either(*allowed)), NOTHING)


def with_unenforced(shape: Shape, more: list[Unenforced]) -> Shape:
    return replace(shape, unenforced=tuple(dict.fromkeys([*shape.unenforced, *more]))) if more else shape


def is_plainly_empty(shape: Shape) -> bool:
    """Whether it can be seen to have no value without working out any term."""
    match shape:
        case Constants():
            return not shape.values
        case Number() | String():
            return shape.is_empty
        case Array():
            return shape.count.is_empty or NOTHING in (*shape.prefix, shape.rest)[: shape.count.least]
        case Object():
            lacks_one = any(term == NOTHING and name in shape.required for name, term in shape.properties)
            return lacks_one or shape.count.within(Span(len(shape.required))).is_empty
    return False
