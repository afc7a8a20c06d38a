"""How a model writes tool calls and thinking, as found from its chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.options import Tool
from tokenloom.text import reasoning, tool_formats
from tokenloom.text.messages import tool_call
from tokenloom.text.reasoning import Thinking
from tokenloom.text.template import Template, TemplateRefusal
from tokenloom.text.tool_formats.base import ToolFormat
from tokenloom.text.tool_formats.fallback import FALLBACK


@dataclass(frozen=True)
class ChatFormat:
    """It is found before the tokenizer is made, since its markers decide which tokens are control tokens."""

    template: Template
    tool_template: Template  # for requests that have tools; most models have only the one
    tool_format: ToolFormat
    template_has_tools: bool  # if not, we write tools and calls into plain messages ourselves
    thinking: Thinking | None

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that a reply's parser looks for."""
        if self.thinking is None:
            return self.tool_format.markers
        return self.thinking.opening, self.thinking.closing, *self.tool_format.markers


def detect_chat_format(
    templates: Mapping[str, Template], named_tokens: Mapping[str, str], tools: str = "auto", thinking: str = "auto"
) -> ChatFormat:
    """`tools` and `thinking` name a format, or are "auto" to take it from the template."""
    template = templates["default"]
    tool_template = templates.get("tool_use", template)
    detected = _detect_tool_format(tool_template, named_tokens)
    named = tool_formats.FORMATS.get(tools)
    tool_format = named or detected or FALLBACK
    if tool_format is FALLBACK:
        template_has_tools = False
    else:
        template_has_tools = tool_format is detected or "tools" in tool_template.variables
    style = reasoning.detect(template.source) if thinking == "auto" else reasoning.STYLES.get(thinking)
    return ChatFormat(template, tool_template, tool_format, template_has_tools, style)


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


def _detect_tool_format(template: Template, named_tokens: Mapping[str, str]) -> ToolFormat | None:
    """Has the template render a call, and sees which format that is."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    tool = Tool("probe_name", "A probe.", schema)
    arguments = {"probe_key": "probe value"}
    messages = [
        {"role": "user", "content": "Probe."},
        {"role": "assistant", "content": "", "tool_calls": [tool_call("abcdefghi", tool.name, arguments)]},
        {"role": "tool", "content": "Done.", "tool_call_id": "abcdefghi"},
    ]
    try:
        text = template.render({**named_tokens, "messages": messages, "tools": [tool_declaration(tool)]})
    except TemplateRefusal:
        return None
    return tool_formats.recognize(text, tool.name, arguments) if "A probe." in text else None
