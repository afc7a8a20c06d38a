"""Chat messages as clients send them, reduced to the one shape that templates expect."""

from typing import Any

from tokenloom.chat.content import IMAGE_PARTS, Content, joined, read_attached, read_image
from tokenloom.errors import RequestError
from tokenloom.options import Body
from tokenloom.options.json_text import parse_json

# role and content (a string); perhaps images (see ImagePart), name, reasoning_content, tool_calls and tool_call_id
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
    items = body.each("messages")
    question = last_question(items)
    return [_read_message(item, is_question=item is question) for item in items]


def last_question(items: list[Body]) -> Body | None:
    """The user's message that is being answered. One that follows a tool's result is how agents attach its files."""
    spoken = [item for item in items if item.take("role") not in ("system", "developer")]
    if spoken and spoken[-1].take("role") == "assistant":  # it is to be continued
        spoken.pop()
    if not spoken or spoken[-1].take("role") != "user" or any(map(_has_a_result, spoken[-2:])):
        return None
    return spoken[-1]


def _has_a_result(item: Body) -> bool:
    """In chat, in Responses or in Messages."""
    parts = item.take("content") if isinstance(item.take("content"), list) else []
    has_block = any(isinstance(part, dict) and part.get("type") == "tool_result" for part in parts)
    return has_block or item.take("role") == "tool" or item.has("output")


def read_role(message: Body) -> str:
    """One of system, user, assistant and tool. A user's message has to have content, though it may be empty."""
    role = message.required("role", str)
    if role not in _ROLES:
        path = message.path("role")
        raise RequestError(f"{path} must be system, developer, user, assistant or tool, not {role[:40]!r}", path)
    if role == "user" and not message.has("content"):
        raise RequestError(f"{message.path('content')} is required in a user's message", message.path("content"))
    return _ROLES[role]


def read_content(holder: Body, name: str = "content", is_question: bool = False, has_images: bool = True) -> Content:
    """A string, or a list of parts."""
    content = holder.take(name)
    if content is None or isinstance(content, str):
        return Content(content or "")
    if not isinstance(content, list):
        raise RequestError(f"{holder.path(name)} must be a string or a list of parts", holder.path(name))
    if all(isinstance(part, str) for part in content):
        return Content("\n".join(content))
    return joined(read_part(part, is_question, has_images) for part in holder.each(name))


def read_text(holder: Body, name: str = "content") -> str:
    """The same, where no model expects an image."""
    return read_content(holder, name, has_images=False).text


def read_part(part: Body, is_question: bool = False, has_images: bool = True) -> Content:
    """What cannot be read is refused in the question. Elsewhere it would stay in the history, and fail it for good."""
    kind = part.optional("type", str) or next((name for name in IMAGE_PARTS if part.has(name)), "text")
    part.accept(_BOOKKEEPING)
    if kind in _TEXT_PARTS:
        return Content(part.optional(_TEXT_PARTS[kind], str) or "")
    if kind in IMAGE_PARTS and has_images:
        return read_image(part, is_question)
    if is_question:
        raise RequestError(f"{part.path('type')}: only text and images are read, not {kind[:40]}", part.path("type"))
    part.drop()
    what = next((word for word in ("image", "audio", "video") if word in kind), "file")
    return Content(f"[The {what} that was here cannot be seen.]")


def tool_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    """Templates want arguments as an object. Those that were cut off, or are too deep, are kept as their text."""
    if isinstance(arguments, str):
        try:
            parsed = parse_json(arguments.encode())
        except ValueError:
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else {"arguments": arguments}
    elif arguments and not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    return {"id": call_id or name, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _read_message(item: Body, is_question: bool) -> Message:
    item.accept(_BOOKKEEPING)
    role = read_role(item)
    thoughts = [item.optional(name, str) for name in ("reasoning_content", "reasoning", "thinking")]
    parts = item.take("content")
    if role == "assistant" and isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        text, thought = _read_answer(item.each("content"))
        content = Content(text)
        thoughts.append(thought)
    else:
        content = read_content(item, is_question=is_question)
    if role != "assistant" and (attached := read_attached(item, is_question)):
        content = joined([attached, content])
    message: Message = {"role": role, **(content or Content(item.optional("refusal", str) or "")).fields()}
    item.accept(["refusal"])
    for name in ("name", "tool_call_id"):
        if value := item.optional(name, str):
            message[name] = value
    if any(thoughts):
        message["reasoning_content"] = next(filter(None, thoughts))
    calls = [_read_call(call) for call in item.each("tool_calls")]
    if older := item.inner("function_call"):
        calls.append(_read_function(None, older))
    if calls:
        message["tool_calls"] = calls
    return message


def _read_answer(parts: list[Body]) -> tuple[str, str]:
    """Its text and its thinking."""
    texts = []
    thoughts = []
    for part in parts:
        if part.take("type") in ("thinking", "reasoning"):
            part.accept(("signature", "closed", *_BOOKKEEPING))
            thoughts.append(read_text(part, "thinking") or read_text(part, "text"))
        elif part.take("type") == "redacted_thinking":
            part.drop()
        else:
            texts.append(read_part(part, has_images=False).text)
    return "\n".join(texts), "\n".join(thoughts)


def _read_call(call: Body) -> dict[str, Any]:
    call.accept(("type", *_BOOKKEEPING))
    call_id = call.optional("id", str)
    if custom := call.inner("custom"):
        return tool_call(call_id, custom.required("name", str), {"input": custom.optional("input", str) or ""})
    return _read_function(call_id, call.inner("function"))


def _read_function(call_id: str | None, function: Body) -> dict[str, Any]:
    function.accept(["parsed_arguments"])
    return tool_call(call_id, function.required("name", str), function.take("arguments"))
