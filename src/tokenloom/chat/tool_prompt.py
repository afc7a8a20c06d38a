"""Tools as a template takes them; and, for a template that takes none, described in the system message."""

import json
from typing import Any

from tokenloom.chat.formats import CallFormat
from tokenloom.chat.messages import Message
from tokenloom.options import Tool

_INSTRUCTIONS = """\
Functions that you can call:
{tools}

To call one, reply in this form:
{example}"""
# For a model that was never trained on tools. Without the examples it either always calls a function or never does.
_COACHING = """

If the user's message is not about one of these functions, reply with normal text and no call. For example:
User: Hi there
Assistant: Hello! How can I help?
User: What is 2 + 2?
Assistant: 2 + 2 is 4.
User: Result of get_time: {"time": "09:30"}
Assistant: It is 09:30."""
COACHING_AFTER_RESULTS = "\n\nNow tell me the answer in plain words, unless another function is needed."
_PLAIN_TYPES = ("string", "integer", "number", "boolean")


def tool_declaration(tool: Tool) -> dict[str, Any]:
    """A tool as templates expect it."""
    function: dict[str, Any] = {"name": tool.name}
    if tool.grammar is not None:
        text = f"{tool.description or ''}\nIts input follows this grammar:\n{tool.grammar.value}"
        function["description"] = text.lstrip()
    elif tool.description is not None:
        function["description"] = tool.description
    function["parameters"] = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def plain_declaration(declaration: dict[str, Any]) -> dict[str, Any]:
    """For a template that walks a schema and trips: each parameter has one type, and the rest in its description."""
    function = declaration["function"]
    schema = function["parameters"]
    properties = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
    required = schema.get("required") if isinstance(schema.get("required"), list) else []
    description = function.get("description", "")
    if rest := {key: value for key, value in schema.items() if key in ("$defs", "definitions", "anyOf", "oneOf")}:
        description += f" Its parameters also have: {json.dumps(rest, ensure_ascii=False)}"
    parameters = {
        "type": "object",
        "properties": {name: _plain_parameter(each) for name, each in properties.items()},
        "required": [name for name in required if isinstance(name, str)],
    }
    return {"type": "function", "function": {**function, "description": description, "parameters": parameters}}


def with_tools_described(
    messages: list[Message], declarations: list[dict[str, Any]], calls: CallFormat, coached: bool
) -> list[Message]:
    example = calls.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in declarations)
    text = _INSTRUCTIONS.format(tools=listing, example=example) + (_COACHING if coached else "")
    own = messages[:1] if messages[0]["role"] == "system" else []
    system = {"role": "system", "content": "\n\n".join([*(message["content"] for message in own), text])}
    return [system, *messages[len(own) :]]


def _plain_parameter(schema: Any) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = str(rest.pop("description", ""))
    kind = rest.get("type")
    if kind in _PLAIN_TYPES:
        del rest["type"]
    elif kind != "object":
        kind = "string"
    if rest:
        description = f"{description} Its schema: {json.dumps(rest, ensure_ascii=False)}".lstrip()
    return {"type": kind, "description": description}
