"""JSON Schema, reduced to values that a grammar can spell. It allows only what the schema allows."""

from dataclasses import dataclass, replace
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.grammar.budget import Budget, TooIntricate
from tokenloom.grammar.schema.builder import ValueBuilder
from tokenloom.grammar.schema.document import Document
from tokenloom.grammar.schema.normal_form import NormalForm
from tokenloom.grammar.schema.shapes import Condition, Object, Shape, Unenforced
from tokenloom.grammar.schema.values import Items, Members, Value

__all__ = ["Schema", "reachable", "read_schema"]

_LEAST_STEPS = 400_000
_STEPS_PER_CHARACTER = 6
_LONGEST_NAME = 200  # of a keyword that is reported as ignored


@dataclass(frozen=True)
class Schema:
    """Its values never change once it is made, so any thread may read them."""

    root: Value
    ignored: tuple[str, ...]  # the keywords that it does not enforce, each with its path


def read_schema(raw: Any, strict: bool, param: str, only_objects: bool = False, simplified: bool = False) -> Schema:
    """Raises a RequestError if no value fits, or if it is `strict` and has a keyword that cannot be enforced.

    With `simplified`, patterns, conditions and the like are not enforced. One that is not strict falls back on that.
    """
    budget = Budget(_LEAST_STEPS + _STEPS_PER_CHARACTER * len(repr(raw)))
    try:
        document = Document(raw, budget)
        normal_form = NormalForm(document, budget, strict, simplified)
        shapes = normal_form.shapes_of((Condition(document.root),))
        root = ValueBuilder(normal_form, budget).build(_at_the_top(shapes, raw, only_objects))
    except RecursionError:
        raise RequestError(f"{param} is nested too deeply", param) from None
    except TooIntricate:
        if not strict and not simplified:
            return read_schema(raw, strict, param, only_objects, simplified=True)
        message = f"{param} is too intricate: its references and unions multiply beyond its own size"
        raise RequestError(message, param, "unsupported_schema") from None
    if not root.is_possible:
        if not strict and not simplified:
            return read_schema(raw, strict, param, only_objects, simplified=True)
        what = "object" if only_objects else "value"
        raise RequestError(f"{param}: we find no finite {what} that fits it", param, "unsupported_schema")
    return Schema(root, tuple(dict.fromkeys(_name(each, strict, param) for each in _take_unenforced(root))))


def reachable(root: Value) -> list[Value]:
    """The root first, and each value once."""
    found = [root]
    seen = {root}
    for value in found:
        for child in value.children():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def _at_the_top(shapes: list[Shape], raw: Any, only_objects: bool) -> list[Shape]:
    """An empty `properties` means no arguments here. Further down it is how people write a free-form object."""
    if isinstance(raw, dict) and raw.get("properties") == {}:
        shapes = [replace(shape, is_listed=True) if isinstance(shape, Object) else shape for shape in shapes]
    return [shape for shape in shapes if isinstance(shape, Object) or not only_objects]


def _take_unenforced(root: Value) -> list[Unenforced]:
    """Those that an answer could reach. The values lose them, so that keeping one does not keep its document."""
    found: list[Unenforced] = []
    for value in reachable(root):
        containers: list[Items | Members] = [*value.arrays, *value.objects]
        found += value.unenforced
        value.unenforced = []
        for each in containers:
            found += each.unenforced
            each.unenforced = ()
    return list(dict.fromkeys(found))


def _name(unenforced: Unenforced, strict: bool, param: str) -> str:
    node, keyword, reason, is_remark = unenforced
    if strict and not is_remark:
        message = f"{param}: {keyword or 'the value'} at {node.path[:1000]} cannot be enforced ({reason})"
        raise RequestError(message, param, "unsupported_schema")
    return f"{param}{node.path}/{keyword}".removesuffix("/")[:_LONGEST_NAME]
