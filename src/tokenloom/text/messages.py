"""Chat messages as clients send them, reduced to the one shape that templates expect."""

from typing import Any

from tokenloom.errors import RequestError
from tokenloom.options import Body
from tokenloom.options.json_text import parse_json

# role and content (a string); perhaps name, reasoning_content, tool_calls and tool_call_id
Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"} | dict.fromkeys(
    ("tool", "function", "ipython"), "tool"
)
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_BOOKKEEPING = (
    "cache_control",
    "prompt_cache_breakpoint",
    "annotations",
    "logprobs",
    "citations",
    "parsed",
    "id",
    "index",
)


def read_messages(body: Body) -> list[Message]:
    body.required("messages", list)
    return [_read_message(message) for message in body.each("messages")]


def read_role(message: Body) -> str:
    """One of system, user, assistant and tool. A user's message has to have content, though it may be empty."""
    role = message.required("role", str)
    if role not in _ROLES:
        path = message.path("role")
        raise RequestError(f"{path} must be system, developer, user, assistant or tool, not {role[:40]!r}", path)
    if role == "user" and not message.has("content"):
        raise RequestError(f"{message.path('content')} is required in a user's message", message.path("content"))
    return _ROLES[role]


def read_content(holder: Body, name: str = "content") -> str:
    """A string, or a list of text parts."""
    content = holder.take(name)
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"{holder.path(name)} must be a string or a list of parts", holder.path(name))
    if all(isinstance(part, str) for part in content):
        return "\n".join(content)
    return "\n".join(read_part(part) for part in holder.each(name))


def read_part(part: Body) -> str:
    kind = part.optional("type", str) or "text"
    if kind not in _TEXT_PARTS:
        raise RequestError(f"{part.path('type')}: this model reads only text, not {kind[:40]}", part.path("type"))
    part.accept(_BOOKKEEPING)
    return part.optional(_TEXT_PARTS[kind], str) or ""


def tool_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    """Templates want arguments as an object. Those that were cut off, or are too deep, are kept as their text."""
    if isinstance(arguments, str):
        try:
            parsed = parse_json(arguments.encode())
        except ValueError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {"arguments": arguments}
    return {"id": call_id or name, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _read_message(item: Body) -> Message:
    item.accept(_BOOKKEEPING)
    item.refuse("audio", "this model reads only text")
    refusal = item.optional("refusal", str) or ""
    message: Message = {"role": read_role(item), "content": read_content(item) or refusal}
    for name in ("name", "tool_call_id"):
        if value := item.optional(name, str):
            message[name] = value
    thoughts = [item.optional(name, str) for name in ("reasoning_content", "reasoning", "thinking")]
    if thought := next(filter(None, thoughts), None):
        message["reasoning_content"] = thought
    calls = [_read_call(call.optional("id", str), call.inner("function"), call) for call in item.each("tool_calls")]
    if older := item.inner("function_call"):
        calls.append(_read_call(None, older, older))
    if calls:
        message["tool_calls"] = calls
    return message


def _read_call(call_id: str | None, function: Body, call: Body) -> dict[str, Any]:
    call.accept(("type", *_BOOKKEEPING))
    function.accept(["parsed_arguments"])
    return tool_call(call_id, function.required("name", str), function.take("arguments"))
