"""The parts of a request that Ollama spells in its own way."""

from typing import Any

from tokenloom.chat.messages import Message, read_messages
from tokenloom.errors import RequestError
from tokenloom.options import Body, Options, OutputFormat, read_options
from tokenloom.options.formats import ANY_OBJECT, checked_format, each_format, only_format
from tokenloom.options.reading import read_fields
from tokenloom.serving.model import Model
from tokenloom.serving.validation import check_list_lengths


def read_answer_options(body: Body, model: Model) -> Options:
    """Any option may stand in `options`, or beside it as on other routes. The one in `options` wins."""
    inner = body.inner("options")
    check_list_lengths(inner, model.settings)
    check_context(inner, model.context)
    for name in ("truncate", "shift"):
        if body.optional(name, bool):
            body.drop(name)  # a prompt that is too long is refused, and an answer ends where the context does
    given = read_fields(inner, skip={"output_format": None})
    formats = [*_read_format(body), *each_format(body), *each_format(inner)]
    given["output_format"] = only_format(formats) or (None, "")
    read_fields(body, skip={"output_format": None, "tools": None})  # so that one that has lost is not called unknown
    return read_options(body, model.defaults, given)


def check_context(options: Body, context: int) -> None:
    """`num_ctx` asks for room. A model's context is fixed when it loads, so more than that is named as ignored."""
    if (options.optional("num_ctx", int) or 0) > context:
        options.drop("num_ctx")


def read_chat_messages(body: Body) -> list[Message]:
    """Ollama's clients leave out a content that is empty, and may give calls and results no ids."""
    items = body.required("messages", list)
    unanswered: list[dict[str, Any]] = []
    num_calls = 0
    for item in (item for item in items if isinstance(item, dict)):
        if item.get("content") is None:
            item["content"] = ""
        if isinstance(item.get("role"), str):
            item["role"] = item["role"].lower()
        if item.get("role") == "tool":
            _pair(item, unanswered)
        elif isinstance(calls := item.get("tool_calls"), list):
            unanswered = [call for call in calls if isinstance(call, dict) and isinstance(call.get("function"), dict)]
            for call in unanswered:
                num_calls += 1
                call["id"] = call.get("id") or f"call_{num_calls}"
                call["function"].pop("index", None)
    return read_messages(body)


def _pair(result: dict[str, Any], unanswered: list[dict[str, Any]]) -> None:
    """A result belongs to the call with its id, or else to the next of its tool, or else to the next."""
    name = result.pop("tool_name", None)
    near = unanswered[:64]  # so that a vast history takes no time in the square of its length
    by_id = [call for call in near if call["id"] == result.get("tool_call_id")]
    by_name = [call for call in near if call["function"].get("name") == name]
    if call := next(iter(by_id or by_name or near), None):
        unanswered.remove(call)
        result["tool_call_id"] = call["id"]
    elif name:
        result.setdefault("name", name)


def _read_format(body: Body) -> list[OutputFormat]:
    value = body.take("format")
    if value is None:
        return []
    if value in ("json", {}):
        return [OutputFormat("json", ANY_OBJECT, param="format")]
    if not isinstance(value, dict) and not str(value).lstrip().startswith("{"):
        raise RequestError('format must be "json" or a JSON schema', "format")
    return [checked_format("json", value, "format")]
