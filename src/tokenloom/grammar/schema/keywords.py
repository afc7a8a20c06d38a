"""Reads one schema's own keywords, in the spellings of every draft and of OpenAPI."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.pattern import read_pattern
from tokenloom.grammar.pattern_syntax import UnsupportedPattern
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema import formats, numerals
from tokenloom.grammar.schema.document import Document, Node
from tokenloom.grammar.schema.shapes import Bound, Constant, Number, Span, String, Unenforced, exact

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
_OTHER_TYPE_NAMES = {
    "dict": "object",
    "list": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
_RENAMED = {"divisibleBy": "multipleOf", "extends": "allOf"}
_COUNTED = {"Length": "length", "Items": "num_items", "Properties": "num_properties", "Contains": "num_contained"}
_ONE_SCHEMA = {
    "additionalProperties": "additional_properties",
    "propertyNames": "property_names",
    "unevaluatedProperties": "unevaluated_properties",
    "unevaluatedItems": "unevaluated_items",
    "contains": "contains",
    "not": "negated",
    "if": "condition",
    "then": "then",
    "else": "otherwise",
}
_COSTLY = ("pattern", "format", "not", "if", "dependencies", "dependentRequired", "dependentSchemas", "multipleOf")


class _Malformed(Exception):
    def __init__(self, reason: str = "its value is not of the kind that this keyword takes") -> None:
        super().__init__(reason)


class SpelledConstant(dict[str, Any]):
    """A schema that stands for a `const` array or object. Unlike a real one it evaluates no members."""


class Pattern(NamedTuple):
    """The strings that every validator takes to match, and those that any might."""

    surely: Regex
    possibly: Regex


@dataclass(eq=False)
class Keywords:
    """What one schema says. Each default says nothing."""

    node: Node
    unenforced: list[Unenforced] = field(default_factory=list)
    types: frozenset[str] | None = None
    enums: list[dict[Constant, None]] = field(default_factory=list)  # of scalars; a value has to be in each
    number: Number = field(default_factory=Number)
    length: Span = field(default_factory=Span)
    pattern: Pattern | None = None
    format: Regex | None = None

    prefix_items: list[Node] = field(default_factory=list)
    items: Node | None = None
    num_items: Span = field(default_factory=Span)
    unique_items: bool = False
    contains: Node | None = None
    num_contained: Span = field(default_factory=lambda: Span(1))
    unevaluated_items: Node | None = None

    properties: dict[str, Node] = field(default_factory=dict)
    pattern_properties: list[tuple[Pattern, Node]] = field(default_factory=list)
    additional_properties: Node | None = None
    property_names: Node | None = None
    required: list[str] = field(default_factory=list)
    num_properties: Span = field(default_factory=Span)
    dependencies: list[tuple[str, str, Node]] = field(default_factory=list)  # keyword, property, what it brings in
    unevaluated_properties: Node | None = None

    references: list[Node] = field(default_factory=list)
    all_of: list[Node] = field(default_factory=list)
    any_ofs: list[list[Node]] = field(default_factory=list)
    one_of: list[Node] = field(default_factory=list)
    negated: Node | None = None
    condition: Node | None = None
    then: Node | None = None
    otherwise: Node | None = None

    num_read: int = 0  # keywords that were understood

    @property
    def string(self) -> String:
        text = regex.both(self.pattern.surely if self.pattern else regex.ANY_TEXT, self.format or regex.ANY_TEXT)
        return String(text=text, length=self.length, source=self.node)


class KeywordReader:
    """With `simplified`, the keywords that can make a grammar large are left unenforced."""

    def __init__(self, document: Document, budget: Budget, simplified: bool) -> None:
        self._document = document
        self._budget = budget
        self._simplified = simplified
        self._read: dict[Node, Keywords] = {}
        self._patterns: dict[str, Pattern] = {}

    def read(self, node: Node) -> Keywords:
        if node not in self._read:
            self._budget.spend(4)
            self._read[node] = self._read_anew(node)
        return self._read[node]

    def _read_anew(self, node: Node) -> Keywords:
        found = Keywords(node)
        if node.raw is False:
            found.types = frozenset()
        elif isinstance(node.raw, dict) and node.raw.get("nullable") is True:
            found.any_ofs = [[node.restated({**node.raw, "nullable": False}), node.restated({"type": "null"})]]
        elif isinstance(node.raw, dict):
            for key in node.raw:
                self._read_keyword(found, key)
        elif node.raw is not True:
            found.unenforced.append(Unenforced(node, "", "it is not a schema"))
        return found

    def _read_keyword(self, found: Keywords, key: str) -> None:
        name = _RENAMED.get(key, key)
        if name not in self._READERS:
            return
        found.num_read += 1
        value = found.node.at(key)
        self._budget.spend(1 + (len(value.raw) if isinstance(value.raw, dict | list) else 0))
        try:
            if self._simplified and name in _COSTLY:
                raise _Malformed("the schema is too intricate with it")
            self._READERS[name](self, found, name, value)
        except (_Malformed, UnsupportedPattern) as error:
            found.unenforced.append(Unenforced(found.node, key, str(error)))

    def _type(self, found: Keywords, key: str, value: Node) -> None:
        given = [str(name).lower() for name in (value.raw if isinstance(value.raw, list) else [value.raw])]
        names = [_OTHER_TYPE_NAMES.get(name, name) for name in given]
        if "any" in names:
            return
        if not names or not TYPES.issuperset(names):
            raise _Malformed("it names no type of JSON's")
        found.types = frozenset(names)

    def _enum(self, found: Keywords, key: str, value: Node) -> None:
        options = _of_type(value.raw, list) if key == "enum" else [value.raw]
        scalars = [option for option in options if not isinstance(option, dict | list)]
        self._budget.spend(0, sum(len(option) for option in scalars if isinstance(option, str)))
        if any(isinstance(option, float) and not math.isfinite(option) for option in scalars):
            raise _Malformed
        if len(scalars) == len(options):
            found.enums.append(dict.fromkeys(map(Constant.of, scalars)))
        else:
            containers = [SpelledConstant(_as_schema(each)) for each in options if isinstance(each, dict | list)]
            found.any_ofs.append([found.node.restated(raw) for raw in ({"enum": scalars}, *containers)])

    def _bound(self, found: Keywords, key: str, value: Node) -> None:
        is_exclusive = key.startswith("exclusive")
        if is_exclusive and isinstance(value.raw, bool):  # draft 4's way, which is read with the bound itself
            return
        bound = Bound(_number(value.raw), is_exclusive or found.node.raw.get(f"exclusive{key.title()}") is True)
        is_lower = key.lower().endswith("minimum")
        if (bound.value if is_lower else -bound.value) > numerals.LARGEST:
            raise _Malformed("it leaves only numbers that are too large to write")
        found.number = found.number.within(Number(low=bound) if is_lower else Number(high=bound))

    def _multiple_of(self, found: Keywords, key: str, value: Node) -> None:
        step = _number(value.raw)
        if step <= 0:
            raise _Malformed
        found.number = found.number.within(Number(step=step, source=found.node))

    def _count(self, found: Keywords, key: str, value: Node) -> None:
        count = _number(value.raw)
        if count < 0 or count.denominator != 1:
            raise _Malformed
        span = getattr(found, _COUNTED[key[3:]])
        changed = replace(span, least=int(count)) if key.startswith("min") else replace(span, most=int(count))
        if changed.least > Span.LARGEST:
            raise _Malformed("no answer is that long")
        setattr(found, _COUNTED[key[3:]], changed)

    def _pattern(self, found: Keywords, key: str, value: Node) -> None:
        found.pattern = self._parsed(_of_type(value.raw, str))

    def _format(self, found: Keywords, key: str, value: Node) -> None:
        found.format = formats.regex_for(str(value.raw))
        if found.format is None:  # outside the standard, where a format is only a remark
            found.unenforced.append(Unenforced(found.node, key, "", is_remark=True))

    def _unique_items(self, found: Keywords, key: str, value: Node) -> None:
        found.unique_items = _of_type(value.raw, bool)

    def _required(self, found: Keywords, key: str, value: Node) -> None:
        if not isinstance(value.raw, bool):  # draft 3 says this on the property itself, and its parent reads it
            found.required += [_of_type(name, str) for name in _of_type(value.raw, list)]

    def _disallow(self, found: Keywords, key: str, value: Node) -> None:
        found.all_of.append(found.node.restated({"not": {"type": value.raw}}))

    def _one_schema(self, found: Keywords, key: str, value: Node) -> None:
        setattr(found, _ONE_SCHEMA[key], value)

    def _items(self, found: Keywords, key: str, value: Node) -> None:
        if key == "items" and not isinstance(value.raw, list):
            found.items = value
            return
        found.prefix_items = _each(value)
        if key == "items" and "additionalItems" in found.node.raw:
            found.items = found.node.at("additionalItems")

    def _properties(self, found: Keywords, key: str, value: Node) -> None:
        children = {name: value.at(name) for name in _of_type(value.raw, dict)}
        if key == "patternProperties":
            found.pattern_properties = [(self._parsed(source), child) for source, child in children.items()]
            return
        found.properties = children
        for name, child in children.items():
            if isinstance(child.raw, dict) and child.raw.get("required") is True:
                found.required.append(name)

    def _dependencies(self, found: Keywords, key: str, value: Node) -> None:
        for name, needs in _of_type(value.raw, dict).items():
            child = value.at(name)
            if isinstance(needs, list | str):
                child = child.restated({"required": [needs] if isinstance(needs, str) else needs})
            found.dependencies.append((key, name, child))

    def _branches(self, found: Keywords, key: str, value: Node) -> None:
        branches = [value] if key == "allOf" and isinstance(value.raw, dict) else _each(value)
        if key == "allOf":
            found.all_of += branches
        elif key == "oneOf":
            found.one_of = branches
        elif branches:
            found.any_ofs.append(branches)

    def _reference(self, found: Keywords, key: str, value: Node) -> None:
        if key != "$ref" and not self._document.has_one_resource:
            raise _Malformed("the schema has several resources that it may lead to")
        target = self._document.resolve(_of_type(value.raw, str), found.node)
        if target is None:
            raise _Malformed("it points to nothing in this schema")
        found.references.append(target)

    def _parsed(self, source: str) -> Pattern:
        if source not in self._patterns:
            readings = (read_pattern(source, self._budget, generous) for generous in (False, True))
            self._patterns[source] = Pattern(*readings)
        return self._patterns[source]

    _READERS: ClassVar[dict[str, Callable[["KeywordReader", Keywords, str, Node], None]]] = {
        "type": _type,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "format": _format,
        "uniqueItems": _unique_items,
        "required": _required,
        "disallow": _disallow,
        **dict.fromkeys(("enum", "const"), _enum),
        **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _bound),
        **dict.fromkeys((end + what for end in ("min", "max") for what in _COUNTED), _count),
        **dict.fromkeys(_ONE_SCHEMA, _one_schema),
        **dict.fromkeys(("items", "prefixItems"), _items),
        **dict.fromkeys(("properties", "patternProperties"), _properties),
        **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _dependencies),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), _branches),
        **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), _reference),
    }


def _of_type(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise _Malformed
    return value


def _number(value: Any) -> Fraction:
    if type(value) is not int and (type(value) is not float or not math.isfinite(value)):
        raise _Malformed
    return exact(value)


def _each(node: Node) -> list[Node]:
    return [node.at(index) for index in range(len(_of_type(node.raw, list)))]


def _as_schema(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """A schema that only this value fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
