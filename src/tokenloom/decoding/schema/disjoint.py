"""Proves, where it easily can, that nothing valid under one schema is valid under another."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tokenloom.decoding.schema.document import Document, Node, TooIntricate, pointer

_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_DEEPEST = 4

Place = tuple[Any, str]  # a schema and its path


class Prover:
    """Compares rewritten schemas (ours) with the client's (theirs). What it has no steps left for is not proved."""

    def __init__(self, ours: Document, theirs: Document) -> None:
        self._ours = ours
        self._theirs = theirs

    def exclusive(self, ours: list[Place], theirs: list[Place], tag: str | None) -> bool:
        """Whether what each of our branches allows is valid under none of their other branches."""
        try:
            return all(self.disjoint(ours[i], theirs[j]) for i, j in self._doubtful_pairs(ours, theirs, tag))
        except TooIntricate:
            return False

    def _doubtful_pairs(self, ours: list[Place], theirs: list[Place], tag: str | None) -> Iterator[tuple[int, int]]:
        """The pairs of branches that fixed values do not tell apart. A discriminated union has none."""
        holders: dict[Hashable, list[int]] = {}
        unfixed = []
        for index, place in enumerate(theirs):
            values = _fixed_values(self._theirs, place, tag)
            if values is None:
                unfixed.append(index)
            for value in values or ():
                holders.setdefault(value, []).append(index)
        for index, place in enumerate(ours):
            values = _fixed_values(self._ours, place, tag)
            if values is None or (tag is not None and not self._always_has(place, tag)):
                others: Iterable[int] = range(len(theirs))
            else:
                others = sorted({*unfixed, *(other for value in values for other in holders.get(value, ()))})
            yield from ((index, other) for other in others if other != index)

    def _always_has(self, place: Place, name: str) -> bool:
        nodes = list(self._ours.conjuncts(*place))
        return _types(nodes) <= {"object"} and any(name in _listed(node, "required") for node, _ in nodes)

    def disjoint(self, first: Place, second: Place, depth: int = _DEEPEST) -> bool:
        self._ours.spend(1)
        if first[0] is False or second[0] is False:
            return True
        if depth == 0:
            return False
        ours = list(self._ours.conjuncts(*first))
        theirs = list(self._theirs.conjuncts(*second))
        our_types = _types(ours)
        their_types = _types(theirs)
        our_values = _values(ours)
        their_values = _values(theirs)
        if our_values is not None and their_values is not None and not _keys(our_values) & _keys(their_values):
            return True
        if all(self._apart_as(kind, ours, theirs, depth) for kind in our_types & their_types):
            return True
        return any(all(self.disjoint(branch, second, depth - 1) for branch in union) for union in _unions(ours)) or any(
            all(self.disjoint(first, branch, depth - 1) for branch in union) for union in _unions(theirs)
        )

    def _apart_as(self, kind: str, ours: list[tuple[Node, str]], theirs: list[tuple[Node, str]], depth: int) -> bool:
        if kind != "object":
            first = _range(kind, ours)
            second = _range(kind, theirs)
            return first[1] < second[0] or second[1] < first[0]
        required = {name for node, _ in ours + theirs for name in _listed(node, "required") if isinstance(name, str)}
        return any(
            self.disjoint(first, second, depth - 1)
            for name in sorted(required)
            for first in _property(ours, name)
            for second in _property(theirs, name)
        )


def _listed(node: Node, key: str) -> list[Any]:
    value = node.get(key)
    return value if isinstance(value, list) else []


def _unions(nodes: list[tuple[Node, str]]) -> list[list[Place]]:
    return [
        [(branch, pointer(path, key, index)) for index, branch in enumerate(branches)]
        for node, path in nodes
        for key in ("anyOf", "oneOf")
        if (branches := _listed(node, key))
    ]


def _values(nodes: list[tuple[Node, str]]) -> list[Any] | None:
    return next(
        ([n["const"]] if "const" in n else _listed(n, "enum") for n, _ in nodes if {"const", "enum"} & n.keys()), None
    )


def _keys(values: list[Any]) -> set[Hashable]:
    """Equal values have equal keys."""
    return {_key(value) for value in values}


def _key(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_key, value))
    key: Hashable = value
    return key


def _fixed_values(document: Document, place: Place, tag: str | None) -> set[Hashable] | None:
    """The only values that a schema allows for its property `tag`, or with no tag for itself. None if it lists none."""
    places = [place] if tag is None else _property(list(document.conjuncts(*place)), tag)
    for each in places:
        values = _values(list(document.conjuncts(*each)))
        if values is not None:
            return _keys(values)
    return None


def _types(nodes: list[tuple[Node, str]]) -> set[str]:
    values = _values(nodes)
    kinds = set(_TYPE_OF.values()) if values is None else {_TYPE_OF[type(value)] for value in values}
    for node, _ in nodes:
        if "type" in node:
            kinds &= {"number" if kind == "integer" else str(kind) for kind in _listed(node, "type") or [node["type"]]}
    return kinds


def _property(nodes: list[tuple[Node, str]], name: str) -> list[Place]:
    found: list[Place] = [(True, "#")]
    for node, path in nodes:
        if isinstance(properties := node.get("properties"), dict) and name in properties:
            found.append((properties[name], pointer(path, "properties", name)))
        elif "additionalProperties" in node and "patternProperties" not in node:
            found.append((node["additionalProperties"], pointer(path, "additionalProperties")))
    return found


def _range(kind: str, nodes: list[tuple[Node, str]]) -> tuple[tuple[float, int], tuple[float, int]]:
    """The bounds on a number, a length or a count. The second part of each nudges it inwards if it is exclusive."""
    lows, highs = {
        "number": ({"minimum": 0, "exclusiveMinimum": 1}, {"maximum": 0, "exclusiveMaximum": -1}),
        "string": ({"minLength": 0}, {"maxLength": 0}),
        "array": ({"minItems": 0}, {"maxItems": 0}),
    }.get(kind, ({}, {}))

    def bounds(keys: dict[str, int]) -> list[tuple[float, int]]:
        return [(n[key], nudge) for n, _ in nodes for key, nudge in keys.items() if type(n.get(key)) in (int, float)]

    return max(bounds(lows), default=(-math.inf, 0)), min(bounds(highs), default=(math.inf, 0))
