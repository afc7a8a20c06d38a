"""Which keywords are enforced, which say nothing, and which cannot be enforced."""

import re
from typing import Any

from tokenloom.decoding.schema.document import Node

PLAIN = frozenset(
    [
        "type",
        "enum",
        "const",
        "required",
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "exclusiveMaximum",
        "multipleOf",
        "minLength",
        "maxLength",
        "pattern",
        "format",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
    ]
)
FORMATS = frozenset(["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"])
# The standard's other formats, each with a narrower one that we can enforce, or a pattern, or None.
NARROWER_FORMATS = {
    "uri-reference": "uri",
    "iri": "uri",
    "iri-reference": "uri",
    "idn-email": "email",
    "idn-hostname": "hostname",
    "uri-template": None,
    "json-pointer": None,
    "relative-json-pointer": None,
    "regex": None,
}
_UNENFORCEABLE = [
    "not",
    "contains",
    "if",
    "uniqueItems",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "disallow",
]


def unenforceable(node: Node) -> list[str]:
    return [key for key in _UNENFORCEABLE if key in node and not _says_nothing(key, node)]


def _says_nothing(key: str, node: Node) -> bool:
    value = node[key]
    if key == "uniqueItems":
        return value is False or node.get("maxItems") in (0, 1)
    if key == "not":
        return value is False
    if key == "if":
        return "then" not in node and "else" not in node
    if key == "contains":
        return node.get("minContains") == 0 and "maxContains" not in node
    if key.startswith("unevaluated") and ("items" if key.endswith("Items") else "additionalProperties") in node:
        return True
    return value is True or value == {} or (key == "propertyNames" and value == {"type": "string"})


def spell_out_names(node: Node, names: list[Node]) -> Node:
    """A map whose keys are limited by `propertyNames` (given as its conjuncts), written without that keyword."""
    rules = {
        key: value
        for part in names
        for key, value in part.items()
        if key in PLAIN and (key, value) != ("type", "string")
    }
    simple = all(part.keys() <= PLAIN | {"$ref", "title", "description"} for part in names)
    once = sum(key in part for part in names for key in rules) == 1
    if not simple or not once or node.keys() & {"properties", "patternProperties"}:
        return node
    values: Any = node.get("additionalProperties", True)
    rest = {key: value for key, value in node.items() if key != "propertyNames"} | {"additionalProperties": False}
    if isinstance(rules.get("enum"), list):
        return rest | {"properties": {name: values for name in rules["enum"] if isinstance(name, str)}}
    return rest | {"patternProperties": {rules["pattern"]: values}} if isinstance(rules.get("pattern"), str) else node


def cause(error: str) -> str:
    """The gist of one of llguidance's messages."""
    return re.sub(r"\s+", " ", error.partition("while processing")[0]).strip()[:400]
