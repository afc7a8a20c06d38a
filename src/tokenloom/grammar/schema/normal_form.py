"""Works a term out into shapes. Every value of those satisfies the term, but for keywords marked as unenforced.

The converse need not hold: where the exact set is too large or cannot be written, a narrower one is taken.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.schema.assertions import Assertions, is_plainly_empty, with_unenforced
from tokenloom.grammar.schema.document import Document, Node
from tokenloom.grammar.schema.keywords import KeywordReader, Keywords
from tokenloom.grammar.schema.rivals import Rivals
from tokenloom.grammar.schema.shapes import (
    ANYTHING,
    EVERY_SHAPE,
    NOTHING,
    Array,
    Object,
    Shape,
    Term,
    Unenforced,
    conjoin,
    simplified,
)
from tokenloom.grammar.schema.violations import Cost, Violations, Way, has_unbreakable, way_to

_MOST_SHAPES = 48  # that conditions may split a value into: each independent one doubles them
_MOST_WAYS = 8
_MOST_CONTAINED = 64
_DEEPEST_PROBE = 4
_OVERLAP = "its branches overlap; anyOf would work"
_LOOP = "it leads back to itself"


class NormalForm:
    """Where it must choose, a `strict` one gives up values, and any other gives up keywords."""

    def __init__(self, document: Document, budget: Budget, strict: bool, simplified: bool) -> None:
        self._reader = KeywordReader(document, budget, simplified)
        itself = weakref.proxy(self)  # a cycle would keep the request's schema until the garbage collector came
        self._assertions = Assertions(self._reader, budget, lambda term: itself.shapes_of(term))
        self._violations = Violations(self._assertions, budget, lambda term: itself._is_empty(term))
        self._document = document
        self._budget = budget
        self._strict = strict
        self._simplified = simplified
        self._shapes: dict[Term, list[Shape]] = {ANYTHING: list(EVERY_SHAPE), NOTHING: []}
        self._unfinished: list[Term] = []
        self._entered: set[Node] = set()  # for the present value: one that is met again would loop for ever
        self._num_ways_missed = 0

    def shapes_of(self, term: Term) -> list[Shape]:
        if term in self._unfinished:  # only `propertyNames` asks this, of a schema that names itself
            return []
        if term not in self._shapes:
            outer = self._entered
            self._entered = set()
            self._unfinished.append(term)
            shapes = self._require(list(EVERY_SHAPE), [node for node, holds in term if holds])
            shapes = self._exclude_all(shapes, [node for node, holds in term if not holds])
            self._shapes[term] = shapes or self._without_a_slip(term)
            self._unfinished.pop()
            self._entered = outer
        return self._shapes[term]

    def _without_a_slip(self, term: Term) -> list[Shape]:
        """A schema that nothing fits has a slip, such as an enum of strings on an array. A loose one does without."""
        (node, holds), *others = term
        if self._strict or others or not holds or not isinstance(node.raw, dict):
            return []
        for keyword in (each for each in ("enum", "const", "allOf", "$ref") if each in node.raw):
            rest = node.restated({key: value for key, value in node.raw.items() if key != keyword})
            if shapes := self._require(list(EVERY_SHAPE), [rest]):
                return [with_unenforced(shape, [Unenforced(node, keyword, "nothing fits it")]) for shape in shapes]
        return []

    def _is_empty(self, term: Term) -> bool:
        """A look ahead, which says no if it would have to go too deep."""
        self._budget.spend(1)
        if term not in self._shapes and (term in self._unfinished or len(self._unfinished) > _DEEPEST_PROBE):
            return False
        return not self.shapes_of(term)

    def _require(self, shapes: list[Shape], nodes: Iterable[Node | None], scope: Node | None = None) -> list[Shape]:
        """The values that fit all these schemas. What leaves no choice comes first, so that there is less to split."""
        members = self._conjuncts(nodes, scope)
        if loops := [each.node for each in members if each.node in self._entered and each.node is not scope]:
            shapes = [with_unenforced(shape, [Unenforced(loops[0], "$ref", _LOOP)]) for shape in shapes]
            members = [each for each in members if each.node not in loops]
        flat = [each for each in members if each.node is scope or not _waits_for_evaluation(each)]
        for keywords in flat:
            narrowed = (self._assertions.narrow(shape, keywords) for shape in shapes)
            shapes = [shape for shape in narrowed if shape is not None]
        for keywords in members:
            with self._inside(keywords.node):
                is_flat = keywords.node is scope or not _waits_for_evaluation(keywords)
                shapes = self._branch(shapes, keywords) if is_flat else self._evaluate(shapes, keywords)
        return self._tidy(shapes)

    def _conjuncts(self, nodes: Iterable[Node | None], scope: Node | None = None, flat: bool = False) -> list[Keywords]:
        """These schemas and all that `$ref` and `allOf` add. What `unevaluated...` waits for is left, unless `flat`."""
        found: dict[Node, Keywords] = {}
        pending: list[tuple[Node, tuple[Node, ...]]] = [
            (node, ()) for node in reversed(list(nodes)) if node is not None
        ]
        while pending:
            node, above = pending.pop()
            self._budget.spend(1 + len(above) // 16)
            if node in above:
                found[node] = replace(found[node], unenforced=[Unenforced(node, "$ref", _LOOP)])
            elif node not in found:
                keywords = found[node] = self._reader.read(node)
                if flat or node is scope or not _waits_for_evaluation(keywords):
                    path = (*above, node)
                    pending += [(part, path) for part in reversed([*keywords.references, *keywords.all_of])]
        return list(found.values())

    def _branch(self, shapes: list[Shape], keywords: Keywords) -> list[Shape]:
        for branches in keywords.any_ofs:
            shapes = self._tidy([shape for branch in branches for shape in self._require(shapes, [branch])])
        if keywords.one_of:
            shapes = self._one_of(shapes, keywords)
        if keywords.contains is not None:
            shapes = self._split(shapes, keywords, "contains", lambda shape: self._contains(shape, keywords))
        if (negated := keywords.negated) is not None:
            shapes = self._split(shapes, keywords, "not", lambda shape: self._exclude(shape, negated))
        if keywords.condition is not None and (keywords.then or keywords.otherwise):
            shapes = self._split(shapes, keywords, "if", lambda shape: self._conditional(shape, keywords))
        for keyword, name, needs in keywords.dependencies:
            shapes = self._split(shapes, keywords, keyword, partial(self._dependent, name, needs))
        return shapes

    def _split(
        self, shapes: list[Shape], keywords: Keywords, keyword: str, cases: Callable[[Shape], list[Shape]]
    ) -> list[Shape]:
        """Replaces each shape by its cases under one keyword."""
        num_missed = self._num_ways_missed
        groups = [cases(shape) for shape in shapes]
        found = self._tidy([shape for group in groups for shape in group])
        is_lost = not found and self._num_ways_missed > num_missed
        if is_lost or (len(found) > max(_MOST_SHAPES, len(shapes)) and not self._strict):
            given_up = Unenforced(keywords.node, keyword, "we find no values that surely satisfy it")
            return [with_unenforced(shape, [given_up]) for shape in shapes]
        return self._some_of_each(groups)

    def _some_of_each(self, groups: list[list[Shape]]) -> list[Shape]:
        """All their shapes; or if those are too many, the first few of each group."""
        in_turn = (shape for row in itertools.zip_longest(*groups) for shape in row if shape is not None)
        return self._tidy(list(in_turn))[: max(_MOST_SHAPES, len(groups))]

    def _one_of(self, shapes: list[Shape], keywords: Keywords) -> list[Shape]:
        fitting = [self._require(shapes, [branch]) for branch in keywords.one_of]
        any_of = self._tidy([shape for group in fitting for shape in group])
        overlapping = [with_unenforced(shape, [Unenforced(keywords.node, "oneOf", _OVERLAP)]) for shape in any_of]
        if self._simplified:
            return overlapping
        num_missed = self._num_ways_missed
        rivals = Rivals(keywords.one_of, lambda node: self._conjuncts([node], flat=True), self._budget)
        found = []
        for index, group in enumerate(fitting):
            alone = []
            for shape in group:
                shape, others = rivals.of(shape, index)
                alone += self._exclude_all([shape], others)
            if group and not alone and not self._strict:  # its author surely meant this branch to be usable
                return overlapping
            found += alone
        return self._tidy(found) if found or self._num_ways_missed == num_missed else overlapping

    def _conditional(self, shape: Shape, keywords: Keywords) -> list[Shape]:
        assert keywords.condition is not None, "the caller has seen to it"
        holding = self._possible(self._require([shape], [keywords.condition, keywords.then]))
        failing = self._possible(self._require(self._exclude(shape, keywords.condition), [keywords.otherwise]))
        return failing + holding

    def _dependent(self, name: str, needs: Node, shape: Shape) -> list[Shape]:
        if not isinstance(shape, Object):
            return [shape]
        absent = self._assertions.with_property(shape, name, NOTHING, is_required=False)
        if shape.is_closed and all(name != own for own, _ in shape.properties):
            return [absent]
        present = self._assertions.with_property(shape, name, ANYTHING, is_required=True)
        return self._possible([absent, *self._require([present], [needs])])

    def _contains(self, shape: Shape, keywords: Keywords) -> list[Shape]:
        """The items that fit are put together: at the start, or straight after those that have their own schemas."""
        count = keywords.num_contained
        if not isinstance(shape, Array):
            return [shape]
        if count.least > _MOST_CONTAINED:
            return [with_unenforced(shape, [Unenforced(keywords.node, "minContains", "it is too high")])]
        fits = self._assertions.term(keywords.contains)
        others = ANYTHING if count.most is None else self._assertions.term(keywords.contains, holds=False)
        found: list[Shape] = []
        for start in dict.fromkeys([0, len(shape.prefix)]) if not count.is_empty else ():
            places = range(start, start + count.least)
            terms = (fits if index in places else others for index in range(max(len(shape.prefix), places.stop)))
            prefix = tuple(conjoin(shape.item(index), term) for index, term in enumerate(terms))
            case = replace(shape, prefix=prefix, rest=conjoin(shape.rest, others))
            found.append(case.with_item(places[-1], ANYTHING) if places else case)
        return self._possible(found)

    def _evaluate(self, shapes: list[Shape], keywords: Keywords) -> list[Shape]:
        """Applies a schema that has `unevaluated...`, which sees only what its own subschemas have covered."""
        found = []
        for shape in shapes:
            outer = shape.evaluated_by
            for each in self._require([replace(shape, evaluated_by=())], [keywords.node], scope=keywords.node):
                inner = each.evaluated_by or ()
                covering = [self._reader.read(node) for node in inner]
                if isinstance(each, Object) and keywords.unevaluated_properties is not None:
                    each = self._unevaluated_properties(each, keywords, covering)
                elif isinstance(each, Array) and keywords.unevaluated_items is not None:
                    each = self._unevaluated_items(each, keywords, covering)
                found.append(replace(each, evaluated_by=None if outer is None else outer + inner))
        return self._tidy(found)

    def _unevaluated_properties(self, shape: Object, keywords: Keywords, covering: list[Keywords]) -> Object:
        if any(
            each.additional_properties or (each.unevaluated_properties and each is not keywords) for each in covering
        ):
            return shape
        matched = regex.either(*(pattern.surely for each in covering for pattern, _ in each.pattern_properties))
        term = self._assertions.term(keywords.unevaluated_properties)
        listed = [name for each in covering for name in each.properties]
        shape = self._assertions.with_rule(shape, regex.anything_but(matched), term, but=listed)
        return replace(shape, wants_others=shape.wants_others or term != NOTHING)

    def _unevaluated_items(self, shape: Array, keywords: Keywords, covering: list[Keywords]) -> Array:
        if any(each.items or (each.unevaluated_items and each is not keywords) for each in covering):
            return shape
        num_covered = max(len(each.prefix_items) for each in covering)
        term = self._assertions.term(keywords.unevaluated_items)
        prefix = (*shape.prefix[:num_covered], *(conjoin(own, term) for own in shape.prefix[num_covered:]))
        return replace(shape, prefix=prefix, rest=conjoin(shape.rest, term))

    def _exclude_all(self, shapes: list[Shape], nodes: Iterable[Node]) -> list[Shape]:
        for node in nodes:
            if not shapes:
                break
            shapes = self._some_of_each([self._exclude(shape, node) for shape in shapes])
        return shapes

    def _exclude(self, shape: Shape, node: Node) -> list[Shape]:
        """Values of the shape that surely do not fit the schema, by the ways that give up the least."""
        ways = []
        for way in self._ways(shape, node):
            ways.append(way)
            if way.cost is Cost.NOTHING:
                break
        for cost in Cost:
            chosen = [way for way in ways if way.cost is cost]
            if chosen and cost is Cost.SENSE and not self._strict:
                self._num_ways_missed += 1
            elif found := list(itertools.islice(filter(None, (self._tidy(w.shapes()) for w in chosen)), _MOST_WAYS)):
                # What fails has evaluated nothing.
                return [replace(each, evaluated_by=shape.evaluated_by) for group in found for each in group]
        return []

    def _ways(self, shape: Shape, node: Node) -> Iterator[Way]:
        members = [each for each in self._conjuncts([node], flat=True) if each.node not in self._entered]
        if self._document.ignores_keywords_beside_ref:
            members = [each for each in members if not each.references]
        self._num_ways_missed += any(map(has_unbreakable, members))
        for keywords in members:
            yield from self._violations.ways(shape, keywords)
        for keywords in members:
            with self._inside(keywords.node):
                unions = [branches for branches in (*keywords.any_ofs, keywords.one_of) if branches]
                results = [self._exclude_all([shape], branches) for branches in unions]
                if keywords.negated is not None:
                    results.append(self._possible(self._require([shape], [keywords.negated])))
            yield from (way_to(shapes, Cost.NOTHING if shapes == [shape] else Cost.SOME_VALUES) for shapes in results)

    def _possible(self, shapes: list[Shape]) -> list[Shape]:
        """Drops the objects that need a property with no value, before later conditions multiply them."""

        def is_possible(shape: Shape) -> bool:
            if not isinstance(shape, Object):
                return True
            terms = (term for name, term in shape.properties if name in shape.required and len(term) > 1)
            return not any(map(self._is_empty, terms))

        return [shape for shape in self._tidy(shapes) if is_possible(shape)]

    def _tidy(self, shapes: list[Shape]) -> list[Shape]:
        self._budget.spend(sum(1 + _size(shape) // 8 for shape in shapes))
        return simplified([shape for shape in shapes if not is_plainly_empty(shape)])

    @contextmanager
    def _inside(self, node: Node) -> Iterator[None]:
        is_new = node not in self._entered
        self._entered.add(node)
        yield
        if is_new:
            self._entered.remove(node)


def _waits_for_evaluation(keywords: Keywords) -> bool:
    return keywords.unevaluated_properties is not None or keywords.unevaluated_items is not None


def _size(shape: Shape) -> int:
    return sum(len(getattr(shape, name, ())) for name in ("properties", "rules", "prefix", "values", "unenforced"))
