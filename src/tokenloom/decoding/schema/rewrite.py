"""The rewrite itself. Every change narrows a schema or leaves it equal, except those reported as ignored."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from llguidance import LLMatcher

from tokenloom import cancellation
from tokenloom.decoding.schema import keywords
from tokenloom.decoding.schema.disjoint import Prover
from tokenloom.decoding.schema.document import Document, Node, TooIntricate, modern, pointer
from tokenloom.errors import RequestError

_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_DEFINITIONS = 2000
_LONGEST_NAME = 200  # of a keyword that is reported as ignored
# A step is a visit to one node, and takes a few microseconds.
_LEAST_STEPS = 100_000
_LEAST_PROOF_STEPS = 600_000
_STEPS_PER_CHARACTER = 2


@dataclass(frozen=True)
class Rewritten:
    """Every `$ref` in it points straight into `definitions`."""

    root: Any
    definitions: dict[str, Any]
    ignored: list[str]

    def standalone(self, node: Any) -> str:
        """The root or a part of it, as llguidance takes it."""
        body = node if isinstance(node, dict) else {} if node else {"enum": []}
        return json.dumps({**body, "$defs": self.definitions, "x-guidance": _ONE_LINE})


@dataclass(frozen=True)
class _Role:
    """What its surroundings ask of a schema."""

    part: bool = False  # it describes an object together with others, so it must not close that object
    shared: frozenset[str] | None = frozenset()  # children that those others describe too; None for all
    tag: str | None = None  # a property to make required, since it tells a oneOf's branches apart


_WHOLE = _Role()


class _OneOf(NamedTuple):
    """A oneOf that has become an anyOf, which is sound once its branches are proved to exclude each other."""

    rewritten: list[Any]
    original: list[Any]
    path: str
    tag: str | None


def rewrite(schema: Any, strict: bool, param: str, probe: bool = False) -> Rewritten:
    """With `probe`, each part is tried on llguidance alone: slow, but it finds the keyword behind a failure."""
    try:
        return _Rewriter(schema, strict, param, probe).run()
    except RecursionError:
        raise RequestError(f"{param} is nested too deeply", param) from None
    except TooIntricate:
        message = f"{param} is too intricate: its references and unions multiply beyond its own size"
        raise RequestError(message, param, "unsupported_schema") from None


class _Rewriter:
    def __init__(self, schema: Any, strict: bool, param: str, probe: bool) -> None:
        self._steps_for_size = _STEPS_PER_CHARACTER * len(repr(schema))
        self._document = Document(schema, _LEAST_STEPS + self._steps_for_size)
        self._strict = strict
        self._param = param
        self._probe = probe
        self._ignored: dict[str, None] = {}
        self._names: dict[tuple[str, _Role], str] = {}
        self._pending: list[tuple[str, Any, str, _Role]] = []
        self._one_ofs: list[_OneOf] = []

    def run(self) -> Rewritten:
        root = self._schema(self._document.root, "#", _WHOLE)
        definitions = {}
        while self._pending:
            name, target, path, role = self._pending.pop()
            definitions[name] = self._schema(target, path, role)
        steps = _LEAST_PROOF_STEPS + self._steps_for_size
        prover = Prover(Document({"$defs": definitions}, steps), Document(self._document.root, steps))
        for union in self._one_ofs:
            ours = [(branch, "#") for branch in union.rewritten]
            theirs = [(branch, pointer(union.path, "oneOf", index)) for index, branch in enumerate(union.original)]
            if not prover.exclusive(ours, theirs, union.tag):
                self._give_up("oneOf", union.path, "its branches may overlap; anyOf would work")
        return Rewritten(root, definitions, list(self._ignored))

    def _give_up(self, key: str, path: str, reason: str = "") -> None:
        if self._strict:
            message = f"{self._param}: {key} at {path[:1000]} cannot be enforced{reason and f' ({reason})'}"
            raise RequestError(message, self._param, "unsupported_schema")
        self._ignore(key, path)

    def _ignore(self, key: str, path: str) -> None:
        self._ignored[(self._param + pointer(path, key))[:_LONGEST_NAME]] = None

    def _typed(self, node: Node, key: str, kind: type, path: str) -> Any:
        if key in node and not isinstance(node[key], kind):
            self._give_up(key, path, "its value has the wrong type")
        return node[key] if isinstance(node.get(key), kind) else kind()

    def _schema(self, node: Any, path: str, role: _Role) -> Any:
        self._document.spend(1, len(path) + len(role.shared or ()))
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._give_up(path.rpartition("/")[2], path.rpartition("/")[0] or "#", "it is not a schema")
            return True
        node = modern(node)
        if "propertyNames" in node and isinstance(node["propertyNames"], dict):
            names = self._document.conjuncts(node["propertyNames"], pointer(path, "propertyNames"))
            node = keywords.spell_out_names(node, [part for part, _ in names])
        for key in keywords.unenforceable(node):
            self._give_up(key, path)
        out = {key: value for key, value in node.items() if key in keywords.PLAIN}
        self._document.spend(0, len(repr(out)))  # a definition is written out again for each role that it has
        self._format(out, path)
        required = self._typed(node, "required", list, path)
        if role.tag is not None:
            required = [*required, role.tag]
        if "required" in out or required:
            out["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
        combined = _sources(node) > 1
        group = self._group(node, path) if combined else [node]
        if combined and role.shared is not None:
            counts = Counter(name for member in group for name in _children(member))
            role = _Role(role.part, role.shared | {name for name, count in counts.items() if count > 1}, role.tag)
        self._descend(node, out, path, role)
        self._combine(node, out, path, _Role(role.part or combined, role.shared, role.tag))
        if role.tag is not None and not combined and not _children(node) and "required" not in node:
            del out["required"]  # whatever this refers to has been given the tag
        if not role.part:
            _close(out, group)
        if self._probe:
            self._find_culprit(out, path)
        return out

    def _format(self, out: Node, path: str) -> None:
        name = str(out.get("format"))
        if "format" not in out or name in keywords.FORMATS:
            return
        del out["format"]
        if narrower := keywords.NARROWER_FORMATS.get(name):
            out["format"] = narrower
        elif name in keywords.NARROWER_FORMATS:
            self._give_up("format", path, f"the format {name} is not supported")
        else:  # outside the standard, where a format is only a remark
            self._ignore("format", path)

    def _descend(self, node: Node, out: Node, path: str, role: _Role) -> None:
        def child(value: Any, name: str, *keys: object) -> Any:
            shared = role.shared is None or name in role.shared
            return self._schema(value, pointer(path, *keys), _Role(True, None) if shared else _WHOLE)

        for key in ("properties", "patternProperties"):
            if key in node:
                out[key] = {name: child(v, name, key, name) for name, v in self._typed(node, key, dict, path).items()}
        if items := self._typed(node, "prefixItems", list, path):
            out["prefixItems"] = [child(item, "[]", "prefixItems", index) for index, item in enumerate(items)]
        for key, name in (("items", "[]"), ("additionalProperties", "{}")):
            if key in node:
                out[key] = child(node[key], name, key)

    def _combine(self, node: Node, out: Node, path: str, role: _Role) -> None:
        def branches(key: str, role: _Role) -> list[Any]:
            return [
                self._schema(b, pointer(path, key, i), role) for i, b in enumerate(self._typed(node, key, list, path))
            ]

        if "$ref" in node:
            if target := self._document.resolve(node["$ref"], path):
                out["$ref"] = f"#/$defs/{self._definition(*target, role)}"
            else:
                self._give_up("$ref", path, "it points to nothing in this schema")
        for key in ("allOf", "anyOf"):
            if found := branches(key, role):
                out[key] = found
        tag = self._tag(node, path) or role.tag
        if found := branches("oneOf", _Role(role.part, role.shared, tag)):
            self._one_ofs.append(_OneOf(found, node["oneOf"], path, tag))
            if "anyOf" in out:
                out["allOf"] = [*out.get("allOf", []), {"anyOf": out["anyOf"]}]
            out["anyOf"] = found

    def _definition(self, path: str, target: Any, role: _Role) -> str:
        if (path, role) not in self._names:
            if len(self._names) == _MOST_DEFINITIONS:
                raise RequestError(f"{self._param} refers to more than {_MOST_DEFINITIONS} definitions", self._param)
            name = self._names[path, role] = f"d{len(self._names)}"
            self._pending.append((name, target, path, role))
        return self._names[path, role]

    def _group(self, node: Node, path: str, hops: int = 3) -> list[Node]:
        """Every schema that may describe the same value as this one."""
        group = []
        for member, at in self._document.conjuncts(node, path):
            group.append(member)
            for key in ("anyOf", "oneOf"):
                for index, branch in enumerate(member[key] if hops and isinstance(member.get(key), list) else []):
                    group += self._group(branch, pointer(at, key, index), hops - 1)
        return group

    def _tag(self, node: Node, path: str) -> str | None:
        """The property that best tells a oneOf's branches apart by fixed values. Pydantic may leave it optional."""
        stated = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
        if isinstance(stated, str):
            return stated
        branches = node["oneOf"] if isinstance(node.get("oneOf"), list) else []
        fixed = [self._fixed_properties(branch, pointer(path, "oneOf", index)) for index, branch in enumerate(branches)]
        if not fixed:
            return None
        in_all = [name for name in fixed[0] if all(name in others for others in fixed)]
        # Not simply the first, which may be a version that is the same in every branch.
        return max(in_all, key=lambda name: len({each[name] for each in fixed}), default=None)

    def _fixed_properties(self, node: Any, path: str) -> dict[str, str]:
        """The properties that have a `const` or an `enum`, and those values as text."""
        fixed = {}
        for member in self._group(node, path):
            for name, child in member["properties"].items() if isinstance(member.get("properties"), dict) else ():
                if isinstance(child, dict) and child.keys() & {"const", "enum"}:
                    fixed[name] = repr([child.get("const"), child.get("enum")])
                    self._document.spend(0, len(fixed[name]))
        return fixed

    def _find_culprit(self, out: Node, path: str) -> None:
        for key in [key for key in out if key in keywords.PLAIN or key == "patternProperties"]:
            alone = {key: dict.fromkeys(out[key], True) if key == "patternProperties" else out[key]}
            if key in ("minProperties", "maxProperties"):
                alone |= {other: out[other] for other in ("required", "additionalProperties") if other in out}
                alone |= {"properties": dict.fromkeys(out.get("properties", ()), True)}
                alone |= {"additionalProperties": alone.get("additionalProperties") is not False}
            cancellation.check()
            error = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": alone}]}))
            if error and "nsatisfiable" not in error:
                self._give_up(key, path, keywords.cause(error))
                del out[key]


def _children(node: Node) -> list[str]:
    """The names of the members that a node describes: "[]" stands for its items, and "{}" for its other properties."""
    names = list(node["properties"]) if isinstance(node.get("properties"), dict) else []
    if "items" in node or "prefixItems" in node:
        names.append("[]")
    if isinstance(node.get("additionalProperties"), dict):
        names.append("{}")
    return names


def _sources(node: Node) -> int:
    """How many schemas describe this value's members at once."""
    count = len(node.keys() & {"$ref", "anyOf", "oneOf"})
    if isinstance(node.get("allOf"), list):
        count += len(node["allOf"])
    if _children(node) or node.keys() & {"required", "additionalProperties", "patternProperties", "minProperties"}:
        count += 1
    return count


def _close(out: Node, group: list[Node]) -> None:
    """An object that lists its properties gets no others, unless its schema asks for them."""
    listing = [member for member in group if isinstance(member.get("properties"), dict)]
    if not listing:
        return
    if len(group) == 1 and not out.keys() & {"type", "enum", "const"}:
        out["type"] = "object"
    if any(member.keys() & {"additionalProperties", "patternProperties", "enum", "const"} for member in group):
        return
    names = [name for member in listing for name in member["properties"]]
    names += [
        name for m in group if isinstance(m.get("required"), list) for name in m["required"] if isinstance(name, str)
    ]
    count = len(set(names))
    if all(not isinstance(m.get("minProperties"), int) or m["minProperties"] <= count for m in group):
        out["properties"] = dict.fromkeys(names, True) | out.get("properties", {})
        out["additionalProperties"] = False
