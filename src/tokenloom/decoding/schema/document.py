"""A schema as its author wrote it: references, and the spellings of older drafts and OpenAPI."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from tokenloom import cancellation

Node = dict[str, Any]

_CHARACTERS_IN_A_STEP = 64
_INDEX = re.compile("0|[1-9][0-9]{0,9}")
_RENAMED = {"divisibleBy": "multipleOf", "extends": "allOf"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


def pointer(path: str, *keys: object) -> str:
    return path + "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def modern(node: Node) -> Node:
    """The node's own keywords, as draft 2020-12 spells them."""
    node = {_RENAMED.get(key, key): value for key, value in node.items()}
    if node.pop("nullable", None) is True:
        return {"anyOf": [node, {"type": "null"}]}
    if isinstance(node.get("allOf"), dict):
        node["allOf"] = [node["allOf"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]  # draft 3 says this on the property itself; its parent picks it up below
    if isinstance(properties := node.get("properties"), dict):
        flagged = [
            name for name, child in properties.items() if isinstance(child, dict) and child.get("required") is True
        ]
        if flagged and isinstance(required := node.get("required", []), list):
            node["required"] = required + flagged
    for key in _COUNTS & node.keys():
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    if node.get("type") == "any":
        del node["type"]
    return node


class TooIntricate(Exception):
    """A document has used up its steps."""


class Document:
    """A schema, and a budget for walking it. References let a small schema describe an exponential walk.

    The budget is in steps, not seconds, so that whether a schema is accepted does not depend on the load.
    """

    def __init__(self, root: Any, max_steps: int) -> None:
        self.root = root
        self._steps_left = max_steps

    def spend(self, steps: int, characters: int = 0) -> None:
        """Text that is built or copied, such as a path, counts too: one long name may be in thousands of them."""
        cancellation.check()
        self._steps_left -= steps + characters // _CHARACTERS_IN_A_STEP
        if self._steps_left < 0:
            raise TooIntricate

    def resolve(self, reference: object, at: str) -> tuple[str, Any] | None:
        """The path and the schema that a `$ref` at some path points to. None if it is not in this document."""
        if not isinstance(reference, str):
            return None
        bases, named = self._index
        while at not in bases:
            at = at.rpartition("/")[0]
        address, _, fragment = reference.partition("#")
        address = _joined(bases[at], address)
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        if address not in named:
            return None
        path, target = named[address]
        for part in unquote(fragment).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(target, dict) and key in target:
                target = target[key]
            elif isinstance(target, list) and _INDEX.fullmatch(key) and int(key) < len(target):
                target = target[int(key)]
            else:
                return None
            path = pointer(path, key)
        return path, target

    def conjuncts(self, node: Any, path: str, hops: int = 8) -> Iterator[tuple[Node, str]]:
        """The node, and the schemas that `$ref` and `allOf` make it obey as well."""
        self.spend(1, len(path))
        if not isinstance(node, dict) or hops == 0:
            return
        # Whoever reads a node goes through its lists, each item in far less time than a step takes.
        self.spend(sum(len(value) for value in (node, *node.values()) if isinstance(value, dict | list)) // 16)
        node = modern(node)
        yield node, path
        if target := self.resolve(node.get("$ref"), path):
            yield from self.conjuncts(target[1], target[0], hops - 1)
        for index, part in enumerate(node["allOf"] if isinstance(node.get("allOf"), list) else []):
            yield from self.conjuncts(part, pointer(path, "allOf", index), hops // 2)

    @cached_property
    def _index(self) -> tuple[dict[str, str], dict[str, tuple[str, Any]]]:
        """The base address at each path that sets one, and the schemas that have an address or an anchor."""
        bases = {"#": ""}
        named = {"": ("#", self.root)}
        pending = [("#", self.root, "")]
        while pending:
            path, node, base = pending.pop()
            if isinstance(node, dict):
                own = node.get("$id")
                address, _, anchor = own.partition("#") if isinstance(own, str) else ("", "", "")
                if address:
                    base = bases[path] = _joined(base, address)
                    named[base] = (path, node)
                if anchor := node.get("$anchor") or node.get("$dynamicAnchor") or anchor:
                    named[f"{base}#{anchor}"] = (path, node)
            for keys, child in _members(node):
                if isinstance(child, dict | list):
                    pending.append((pointer(path, *keys), child, base))
                    self.spend(0, len(pending[-1][0]) + len(base))
        return bases, named


def _members(node: Any) -> Iterator[tuple[tuple[object, ...], Any]]:
    """Whatever inside a node may be or hold a schema, with the keys that lead to it."""
    if isinstance(node, list):
        yield from (((index,), item) for index, item in enumerate(node))
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                yield from (((key, name), child) for name, child in value.items())
            elif key not in _DATA:
                yield (key,), value


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address
