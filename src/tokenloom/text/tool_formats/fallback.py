"""Tools for a template that has none: they are described in the system message, and calls become plain turns."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.text.tool_formats.base import ToolFormat

FALLBACK = ToolFormat(
    name="fallback",
    trigger="<tool_call>",
    lead="[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    separator=", ",
    closing="]</tool_call>",
)

_INSTRUCTIONS = """\
You can call functions. These are the tools that you have:
<tools>{tools}</tools>

When a tool can do what the user asks, reply with only the call, in exactly this form:
{example}
When no tool fits, or a tool's result has already come, answer the user in plain words."""


def spell_out(
    messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], shape: ToolFormat
) -> list[dict[str, Any]]:
    """The conversation with nothing but system, user and assistant text in it."""
    plain: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = [plain.pop()["content"]] if after_result else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif calls := message.get("tool_calls"):
            written = shape.write([call["function"] for call in calls])
            plain.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip()})
        else:
            plain.append(message)
        after_result = message["role"] == "tool"
    if tools:
        example = shape.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
        text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain
