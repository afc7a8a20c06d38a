"""Finds the branches of a `oneOf` that a value may also fit, without trying every pair."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from tokenloom.grammar.budget import Budget
from tokenloom.grammar.schema.document import Node
from tokenloom.grammar.schema.keywords import Keywords
from tokenloom.grammar.schema.shapes import Constant, Constants, Object, Shape

_Enums = dict[str | None, dict[Constant, None]]  # by property; under None, that of the value itself


class Rivals:
    """A *tag* is a property that has an enum in every branch. `conjuncts` gives all that a schema surely asks."""

    def __init__(self, branches: list[Node], conjuncts: Callable[[Node], list[Keywords]], budget: Budget) -> None:
        self._branches = branches
        self._conjuncts = conjuncts
        self._budget = budget
        self._enums = [self._enums_of(branch) for branch in branches]
        self._holders: dict[str | None, dict[Constant, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, enums in enumerate(self._enums):
            for name, values in enums.items():
                budget.spend(len(values))
                for value in values:
                    self._holders[name][value].append(index)
        counts = Counter(name for enums in self._enums for name in enums if name is not None)
        tags = [name for name, count in counts.items() if count == len(branches) and len(self._holders[name]) > 1]
        # Not simply the first, which may be a version that most branches share.
        self._tag = max(tags, key=lambda name: len(self._holders[name]), default=None)
        self._without_enum = [index for index, enums in enumerate(self._enums) if None not in enums]

    def of(self, shape: Shape, branch: int) -> tuple[Shape, list[Node]]:
        """For a shape that fits this branch: the others that it may fit, once its tag is required.

        Pydantic leaves a tag optional if it has a default, but without the tag a value could fit every branch.
        """
        if isinstance(shape, Constants):
            found = {*self._without_enum, *(index for value in shape.values for index in self._holders[None][value])}
        elif isinstance(shape, Object) and self._tag is not None:
            shape = replace(shape, required=shape.required | {self._tag})
            found = {index for value in self._enums[branch][self._tag] for index in self._holders[self._tag][value]}
        else:
            found = set(range(len(self._branches)))
        self._budget.spend(1 + len(found) // 8)
        return shape, [self._branches[index] for index in sorted(found - {branch})]

    def _enums_of(self, branch: Node) -> _Enums:
        members = self._conjuncts(branch)
        children = [(name, self._conjuncts(node)) for each in members for name, node in each.properties.items()]
        return {name: each.enums[0] for name, group in [(None, members), *children] for each in group if each.enums}
