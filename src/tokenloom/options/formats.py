"""The many spellings of a constraint."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from tokenloom.errors import RequestError
from tokenloom.options.body import Body, expect
from tokenloom.options.declared import OutputFormat
from tokenloom.options.json_text import parse_json

Kind = Literal["json", "regex", "choice", "grammar"]

ANY_OBJECT = {"type": "object"}
SPELLINGS: dict[Kind, tuple[str, ...]] = {
    "json": ("json_schema", "guided_json"),
    "regex": ("regex", "guided_regex", "regex_pattern"),
    "choice": ("guided_choice",),
    "grammar": ("grammar", "guided_grammar", "grammar_string", "ebnf"),
}


def read_format(body: Body) -> tuple[OutputFormat, str] | None:
    return only_format(list(each_format(body)))


def only_format(found: list[OutputFormat]) -> tuple[OutputFormat, str] | None:
    if not found:
        return None
    for other in found:
        if (
            other is not found[0]
            and len({json.dumps([f.kind, f.value], sort_keys=True) for f in (other, found[0])}) > 1
        ):
            raise RequestError(f"{found[0].param} and {other.param} are different constraints; send one", other.param)
    chosen = max(found, key=lambda candidate: candidate.strict)
    return chosen, chosen.param


def each_format(body: Body) -> Iterator[OutputFormat]:
    yield from typed_format(body.inner("response_format"))
    for kind, names in SPELLINGS.items():
        for name in names:
            if (value := body.take(name)) is not None and not (name == "json_schema" and value == {}):
                yield checked_format(kind, value, name)
    structured = body.inner("structured_outputs")
    structured.refuse("structural_tag", "use tools or a grammar")
    for kind in SPELLINGS:
        if (value := structured.take(kind)) is not None:
            yield checked_format(kind, value, structured.path(kind))
    if structured.take("json_object"):
        yield OutputFormat("json", ANY_OBJECT, param=structured.path("json_object"))


def typed_format(shape: Body) -> Iterator[OutputFormat]:
    """`response_format`, or the flatter objects that Responses and Messages have in its place."""
    kind = shape.required("type", str) if shape else "text"
    if kind == "text":
        return
    if kind not in ("json_object", "json_schema"):
        path = shape.path("type")
        raise RequestError(f"{path} must be text, json_object or json_schema, not {kind[:40]!r}", path)
    holder = shape.inner("json_schema") or shape
    holder.accept(("name", "description"))
    schema = holder.take("schema")
    strict = holder.optional("strict", bool)
    path = holder.path("schema")
    if schema is None and kind == "json_schema":
        raise RequestError(f"{path} is required", path)
    if kind == "json_object" and not schema:
        yield OutputFormat("json", ANY_OBJECT, param=shape.path("type"))
    else:
        yield OutputFormat("json", _schema(schema, path), strict is not False, path)


def checked_format(kind: Kind, value: Any, path: str) -> OutputFormat:
    if kind == "json":
        return OutputFormat(kind, _schema(value, path), param=path)
    if kind == "choice":
        choices = [expect(item, str, f"{path}[{index}]") for index, item in enumerate(expect(value, list, path))]
        return OutputFormat(kind, choices, param=path)
    return OutputFormat(kind, expect(value, str, path), param=path)


def _schema(value: Any, path: str) -> Any:
    if isinstance(value, str):
        try:
            value = parse_json(value.encode())
        except ValueError as error:
            raise RequestError(f"{path} {error}", path) from None
    return value if isinstance(value, bool) else expect(value, dict, path)
