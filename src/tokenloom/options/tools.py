"""Tools and the choice among them, as chat completions spell them."""

import re
from collections.abc import Callable
from dataclasses import replace

from tokenloom.errors import RequestError
from tokenloom.options.body import Body
from tokenloom.options.declared import OutputFormat, Tool, ToolChoice

# Wider than OpenAI's rule, since MCP servers use dots, slashes and spaces; but nothing that needs escaping.
_NAME = re.compile(r'[^\x00-\x1f\x7f"\\<>\[\]{}]{1,256}')
_ONE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def check_name(name: str, path: str) -> str:
    if not _NAME.fullmatch(name):
        raise RequestError(f"{path} must be at most 256 characters, with no quotes, brackets or backslashes", path)
    return name


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tool(function: Body, schema_field: str = "parameters") -> Tool:
    return Tool(
        check_name(function.required("name", str), function.path("name")),
        function.optional("description", str),
        function.optional(schema_field, dict),
        bool(function.optional("strict", bool)),
        function.path(schema_field),
    )


def read_custom_tool(custom: Body) -> Tool:
    """Chat nests the grammar one level deeper than Responses does."""
    shape = custom.inner("format")
    grammar = None
    if shape.take("type") not in (None, "text"):
        shape = shape.inner("grammar") or shape
        is_regex = shape.required("syntax", str) == "regex"
        grammar = OutputFormat(
            "regex" if is_regex else "grammar", shape.required("definition", str), param=shape.path("definition")
        )
    return replace(read_tool(custom), parameters=_ONE_INPUT, strict=True, is_custom=True, grammar=grammar)


class ToolList:
    """A request's usable tools. Agents gather theirs from many servers, so one odd tool does not fail the rest."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._first_error: RequestError | None = None

    def add(self, item: Body, read: Callable[[Body], Tool]) -> Tool | None:
        """A tool that cannot be read, or whose name is taken, is dropped and named as ignored."""
        try:
            tool = read(item)
        except RequestError as error:
            self._first_error = self._first_error or RequestError(str(error), error.param)
        else:
            if self._tools.setdefault(tool.name, tool) is tool:
                return tool
        item.drop()
        return None

    def remove(self, name: str) -> None:
        self._tools.pop(name, None)

    def finish(self) -> list[Tool] | None:
        """It raises if there were only odd ones."""
        if not self._tools and self._first_error is not None:
            raise RequestError(str(self._first_error), self._first_error.param)
        return list(self._tools.values()) or None


def read_tools(body: Body) -> tuple[list[Tool], str] | None:
    for param, read in (("tools", _read_chat_tool), ("functions", read_tool)):
        tools = ToolList()
        for item in body.each(param, lenient=True):
            tools.add(item, read)
        if found := tools.finish():
            return found, param
    return None


def _read_chat_tool(item: Body) -> Tool:
    kind = item.optional("type", str) or "function"
    if kind not in ("function", "custom"):
        raise RequestError(f"{item.path('type')}: only function and custom tools work here, not {kind[:40]!r}", "tools")
    return read_tool(item.inner(kind)) if kind == "function" else read_custom_tool(item.inner(kind))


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
    names: list[str] = []
    for item in allowed.each("tools"):
        if item.take("type") in (None, "function", "custom"):
            names.append(_name_in(item))
        else:  # a hosted tool
            item.drop()
    return ToolChoice(
        "none" if not names else "required" if allowed.take("mode") == "required" else "auto", tuple(names)
    ), param


def _name_in(reference: Body) -> str:
    reference.accept(["type"])
    named = reference.inner("function") or reference.inner("custom") or reference
    return flat_name(named.optional("namespace", str), named.required("name", str))
