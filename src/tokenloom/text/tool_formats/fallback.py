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

# Without the examples, a small model either always calls a function or never does.
_INSTRUCTIONS = """\
Functions that you can call:
{tools}

To call one, reply in this form:
{example}

If the user's message is not about one of these functions, reply with normal text and no call. For example:
User: Hi there
Assistant: Hello! How can I help?
User: What is 2 + 2?
Assistant: 2 + 2 is 4.
User: Result of get_time: {{"time": "09:30"}}
Assistant: It is 09:30."""
_AFTER_RESULTS = "\n\nNow tell me the answer in plain words, unless another function is needed."


def spell_out(
    messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], shape: ToolFormat
) -> list[dict[str, Any]]:
    """The conversation with nothing but system, user and assistant text in it."""
    plain: list[dict[str, Any]] = []
    after_result = False
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    for message in messages:
        if message["role"] == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name") or "the function"
            result = f"Result of {name}: {message['content']}{_AFTER_RESULTS}"
            earlier = [plain.pop()["content"].removesuffix(_AFTER_RESULTS)] if after_result else []
            plain.append({"role": "user", "content": "\n".join([*earlier, result])})
        elif calls := message.get("tool_calls"):
            written = shape.write([call["function"] for call in calls])
            plain.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip()})
        else:
            plain.append(message)
        after_result = message["role"] == "tool"
    if tools:
        example = shape.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listing, example=example)
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain
