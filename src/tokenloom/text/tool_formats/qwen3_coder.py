"""Qwen3-Coder and Qwen 3.5: each argument between tags of its own, with strings written as they are."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.options import Tool
from tokenloom.text.reader import Parsing, Reader, Sink
from tokenloom.text.tool_formats.base import ToolFormat

BEFORE_KEY = "<parameter="
AFTER_KEY = ">\n"
AFTER_VALUE = "\n</parameter>\n"
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template prints these values
_END = "</function>"
_MOST_HOPS = 8
_MOST_BRANCHES = 4096
_SCALARS: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
}
_NOTES = {"type", "title", "description", "default", "examples"}


@dataclass(frozen=True)
class Parameter:
    """How a parameter's values are written: strings as they are, if that leaves no doubt, and all else as JSON."""

    strings: list[dict[str, Any]]  # the schema's branches that are written as they are
    others: set[str]  # the types that it allows beside them; "*" for any
    unbounded: set[str]  # those of them of which it allows every value

    @classmethod
    def named(cls, key: str, root: dict[str, Any]) -> "Parameter":
        holder = next(_branches({"$ref": root["$ref"]}, root, _MOST_HOPS)) if "$ref" in root else root
        properties = holder["properties"] if isinstance(holder.get("properties"), dict) else {}
        schema = properties.get(key, holder.get("additionalProperties", True))
        branches = list(itertools.islice(_branches(schema, root, _MOST_HOPS), _MOST_BRANCHES + 1))
        if len(branches) > _MOST_BRANCHES:  # a union that refers to itself multiplies with each hop
            return cls([], {"*"}, set())
        strings = [branch for branch in branches if branch.get("type") == "string"]
        others = [branch for branch in branches if branch.get("type") != "string"]
        unbounded = {str(branch.get("type")) for branch in others if branch.keys() <= _NOTES}
        # Otherwise a string such as 3 could be read back as a number that the schema forbids.
        plain = all(branch.keys() <= _NOTES for branch in others) and unbounded <= {"*", *_SCALARS}
        return cls(strings if plain else [], {str(branch.get("type")) for branch in others}, unbounded)

    def allows(self, value: Any) -> bool:
        return bool(self.unbounded & {"*", *(name for name, kinds in _SCALARS.items() if type(value) in kinds)})

    def to_json(self, text: str) -> str:
        try:
            value = PYTHON_WORDS[text] if text in PYTHON_WORDS else json.loads(text, parse_constant=int)
        except (ValueError, RecursionError):
            return _quoted(text)
        if self.strings and not self.allows(value):
            return _quoted(text)
        return json.dumps(value) if text in PYTHON_WORDS else text


def _branches(schema: Any, root: dict[str, Any], hops: int) -> Iterator[dict[str, Any]]:
    """A schema as alternatives, each of one type where that is easy to see."""
    if schema is True or (isinstance(schema, dict) and schema.keys() <= _NOTES - {"type"}):
        yield from ({"type": "string"}, {"type": "*"})
    elif not isinstance(schema, dict) or hops == 0:
        yield {}
    elif schema.get("nullable") is True:
        yield from _branches({key: value for key, value in schema.items() if key != "nullable"}, root, hops)
        yield {"type": "null"}
    elif (rest := schema.keys() - (_NOTES - {"type"})) == {"anyOf"} and isinstance(schema["anyOf"], list):
        for branch in schema["anyOf"]:
            yield from _branches(branch, root, hops // 2)
    elif rest == {"$ref"}:
        target: Any = root
        for key in str(schema["$ref"]).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _branches(target, root, hops - 1)
    elif isinstance(schema.get("type"), list) and not schema.keys() & {"enum", "const"}:
        yield from ({"type": "null"} if kind == "null" else {**schema, "type": kind} for kind in schema["type"])
    elif isinstance(values := schema.get("enum", [schema.get("const")]), list) and all(type(v) is str for v in values):
        yield {"type": "string", **schema}
    else:
        yield schema


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _read(reader: Reader, tool: Tool, sink: Sink) -> Parsing[None]:
    opening = "{"
    while (found := (yield from reader.until([BEFORE_KEY, _END], len))) == BEFORE_KEY:
        if (key := (yield from reader.collect(AFTER_KEY))) is None:
            return
        sink(f"{opening}{json.dumps(key, ensure_ascii=False)}: ")
        opening = ", "
        parameter = Parameter.named(key, tool.parameters or {})
        if parameter.strings and not parameter.others:
            sink('"')
            if (yield from reader.until([AFTER_VALUE], lambda text: sink(_quoted(text)[1:-1]), certain=True)):
                sink('"')
        elif (text := (yield from reader.collect(AFTER_VALUE))) is not None:
            sink(parameter.to_json(text))
    if found:
        sink("{}" if opening == "{" else "}")


def _write(arguments: Any) -> str:
    pairs = arguments.items() if isinstance(arguments, dict) else []
    texts = {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in pairs}
    return "".join(BEFORE_KEY + key + AFTER_KEY + text + AFTER_VALUE for key, text in texts.items())


QWEN3_CODER = ToolFormat(
    name="qwen3_coder",
    trigger="<tool_call>",
    lead="\n",
    before_name="<function=",
    after_name=">\n",
    after_arguments=_END,
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    after_free_text=AFTER_VALUE,
    syntax="xml",
    read_arguments=_read,
    write_arguments=_write,
)
