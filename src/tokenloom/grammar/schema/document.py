"""A schema's document: its parts, where each one is, and what a reference points to."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from tokenloom.grammar.budget import Budget

_INDEX = re.compile("0|[1-9][0-9]{0,9}")
_DATA = ("const", "enum", "default", "examples")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_LONGEST_KEY = 200  # as a path shows it


@dataclass(frozen=True, eq=False)
class _Place:
    """Nodes know their places and not their parents. With no cycle, a request's schema is freed as soon as it ends."""

    parent: "_Place | None" = None
    key: str | int | None = None


class Node:
    """A place in a document, and the JSON that is there. Nodes compare by identity."""

    def __init__(self, raw: Any, place: _Place | None = None) -> None:
        self.raw = raw
        self.place = place or _Place()
        self._children: dict[str | int, Node] = {}

    def at(self, key: str | int) -> "Node":
        if key not in self._children:
            self._children[key] = Node(self.raw[key], _Place(self.place, key))
        return self._children[key]

    def restated(self, raw: Any) -> "Node":
        """A schema of our own making, which errors report at this place."""
        return Node(raw, _Place(self.place))

    @property
    def path(self) -> str:
        """As a JSON pointer, for messages."""
        keys = []
        place = self.place
        while place.parent is not None:
            if place.key is not None:
                keys.append(str(place.key)[:_LONGEST_KEY].replace("~", "~0").replace("/", "~1"))
            place = place.parent
        return "/".join(["#", *reversed(keys)])


class Document:
    """It resolves references within itself, and never fetches another."""

    def __init__(self, raw: Any, budget: Budget) -> None:
        self.root = Node(raw)
        self._budget = budget
        draft = str(raw.get("$schema")) if isinstance(raw, dict) else ""
        self.ignores_keywords_beside_ref = _OLD_DRAFT.search(draft) is not None

    @property
    def has_one_resource(self) -> bool:
        """If so, a dynamic reference can only lead where a plain one does."""
        return len(self._index[0]) == 1

    def resolve(self, reference: str, source: Node) -> Node | None:
        """None if it points to nothing in this document."""
        bases, named = self._index
        place = source.place
        while place not in bases and place.parent is not None:
            place = place.parent
        address, _, fragment = reference.partition("#")
        self._budget.spend(2, len(reference) + len(bases[place]))
        address = _joined(bases[place], address)
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        found = _follow(named.get(address), fragment)
        # Many schemas give each part an id for a label, and still mean the whole document by "#".
        return found or (_follow(self.root, fragment) if reference.startswith("#") else None)

    @cached_property
    def _index(self) -> tuple[dict[_Place, str], dict[str, Node]]:
        """The base address of each schema that sets one, and the schemas that have an address or an anchor."""
        bases = {self.root.place: ""}
        named = {"": self.root}
        pending = [(self.root, "")]
        while pending:
            node, base = pending.pop()
            self._budget.spend(1)
            if isinstance(node.raw, dict):
                own = node.raw.get("$id", node.raw.get("id"))
                address, _, anchor = own.partition("#") if isinstance(own, str) else ("", "", "")
                if address:
                    base = bases[node.place] = _joined(base, address)
                    named.setdefault(base, node)
                if anchor := node.raw.get("$anchor") or node.raw.get("$dynamicAnchor") or anchor:
                    named[f"{base}#{anchor}"] = node
                self._budget.spend(0, len(base) if address or anchor else 0)
            pending += [(child, base) for child in _possible_schemas(node)]
        return bases, named


def _follow(node: Node | None, pointer: str) -> Node | None:
    for part in unquote(pointer).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if node is not None and isinstance(node.raw, dict) and key in node.raw:
            node = node.at(key)
        elif node is not None and isinstance(node.raw, list) and _INDEX.fullmatch(key) and int(key) < len(node.raw):
            node = node.at(int(key))
        else:
            return None
    return node


def _possible_schemas(node: Node) -> list[Node]:
    """Whatever inside a node may be a schema, or hold one."""
    found = []
    for child in _containers_in(node, skip=_DATA):
        is_map = isinstance(child.raw, dict) and child.place.key in _MAPS
        found += _containers_in(child) if is_map else [child]
    return found


def _containers_in(node: Node, skip: tuple[str, ...] = ()) -> list[Node]:
    if not isinstance(node.raw, dict | list):
        return []
    items = node.raw.items() if isinstance(node.raw, dict) else enumerate(node.raw)
    return [node.at(key) for key, value in items if isinstance(value, dict | list) and key not in skip]


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address
