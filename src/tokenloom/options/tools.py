"""Tools and the choice among them, as chat completions spell them."""

import re

from tokenloom.errors import RequestError
from tokenloom.options.body import Body
from tokenloom.options.declared import Tool, ToolChoice

# Wider than OpenAI's rule, since MCP servers use dots, slashes and spaces; but nothing that needs escaping.
_NAME = re.compile(r'[^\x00-\x1f\x7f"\\<>\[\]{}]{1,256}')


def check_name(name: str, path: str) -> str:
    if not _NAME.fullmatch(name):
        raise RequestError(f"{path} must be at most 256 characters, with no quotes, brackets or backslashes", path)
    return name


def read_tool(function: Body, schema_field: str = "parameters") -> Tool:
    return Tool(
        check_name(function.required("name", str), function.path("name")),
        function.optional("description", str),
        function.optional(schema_field, dict),
        bool(function.optional("strict", bool)),
        function.path(schema_field),
    )


def read_tools(body: Body) -> tuple[list[Tool], str] | None:
    tools = []
    for item in body.each("tools"):
        if (kind := item.optional("type", str) or "function") != "function":
            raise RequestError(f"{item.path('type')}: only function tools work here, not {kind[:40]!r}", "tools")
        tools.append(read_tool(item.inner("function")))
    if tools:
        return tools, "tools"
    functions = [read_tool(item) for item in body.each("functions")]
    return (functions, "functions") if functions else None


def read_tool_choice(body: Body) -> tuple[ToolChoice, str] | None:
    param = "function_call" if body.take("tool_choice") is None else "tool_choice"
    value = body.take(param)
    if value is None:
        return None
    if value in ("auto", "none", "required"):
        return ToolChoice(value), param
    if not isinstance(value, dict):
        raise RequestError(f"{param} must be auto, none, required or an object that names a tool", param)
    choice = body.inner(param)
    if choice.take("type") != "allowed_tools":
        return ToolChoice("required", (_name_in(choice),), single=True), param
    allowed = choice.inner("allowed_tools") or choice
    if allowed.take("mode") not in (None, "auto", "required"):
        raise RequestError(f"{allowed.path('mode')} must be auto or required", allowed.path("mode"))
    names = tuple(_name_in(item) for item in allowed.each("tools"))
    return ToolChoice(
        "none" if not names else "required" if allowed.take("mode") == "required" else "auto", names
    ), param


def _name_in(reference: Body) -> str:
    reference.accept(["type"])
    return (reference.inner("function") or reference).required("name", str)
