"""Proves, where it easily can, that nothing valid under one schema is valid under another."""

import math
from typing import Any

from tokenloom.decoding.schema.document import Document, Node, pointer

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
_MOST_STEPS = 200_000

Place = tuple[Any, str]  # a schema and its path


class Prover:
    """The schemas on the two sides may come from different documents."""

    def __init__(self, ours: Document, theirs: Document) -> None:
        self._ours, self._theirs = ours, theirs
        self._steps = 0

    def disjoint(self, first: Place, second: Place, depth: int = _DEEPEST) -> bool:
        self._steps += 1
        if first[0] is False or second[0] is False:
            return True
        if depth == 0 or self._steps > _MOST_STEPS:
            return False
        ours, theirs = list(self._ours.conjuncts(*first)), list(self._theirs.conjuncts(*second))
        our_types, their_types = _types(ours), _types(theirs)
        our_values, their_values = _values(ours), _values(theirs)
        if our_values is not None and their_values is not None and not any(v in their_values for v in our_values):
            return True
        if all(self._apart_as(kind, ours, theirs, depth) for kind in our_types & their_types):
            return True
        return any(all(self.disjoint(branch, second, depth - 1) for branch in union) for union in _unions(ours)) or any(
            all(self.disjoint(first, branch, depth - 1) for branch in union) for union in _unions(theirs)
        )

    def _apart_as(self, kind: str, ours: list[tuple[Node, str]], theirs: list[tuple[Node, str]], depth: int) -> bool:
        if kind != "object":
            first, second = _range(kind, ours), _range(kind, theirs)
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
