"""Tools for a template that has none: they are described in the system message, and calls become plain turns."""

import itertools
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
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            results = "\n".join(_result(message, names) for message in run)
            plain.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            plain += [_with_calls_written(message, shape) for message in run]
    if tools:
        example = shape.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listing, example=example)
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, text])})
    return plain


def _result(message: dict[str, Any], names: dict[str | None, str]) -> str:
    name = names.get(message.get("tool_call_id")) or message.get("name") or "the function"
    return f"Result of {name}: {message['content']}"


def _with_calls_written(message: dict[str, Any], shape: ToolFormat) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    written = shape.write([call["function"] for call in message["tool_calls"]])
    return {"role": "assistant", "content": f"{message['content']}\n{written}".lstrip()}
