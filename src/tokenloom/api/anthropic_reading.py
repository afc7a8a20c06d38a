"""The system prompt, blocks and tools of a Messages request."""

from tokenloom.errors import RequestError
from tokenloom.options import Body, Tool, ToolChoice
from tokenloom.options.formats import each_format, only_format, typed_format
from tokenloom.options.reading import Found
from tokenloom.options.tools import read_tool
from tokenloom.text.messages import Message, read_content, read_part, read_role, tool_call

# Claude Code starts its system prompt with this and a changing hash, which would spoil every prefix.
BILLING_LINE = "x-anthropic-billing-header:"
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def read_system(body: Body) -> str:
    if not isinstance(body.take("system"), list):
        return read_content(body, "system")
    texts = []
    for block in body.each("system"):
        if (text := read_part(block)).startswith(BILLING_LINE) and "\n" not in text.strip():
            block.drop()
        else:
            texts.append(text)
    return "\n".join(texts)


def _read_block(block: Body) -> str:
    if block.take("type") == "tool_reference":
        return f"The tool {block.required('tool_name', str)} is available."
    if block.take("type") == "document" and (source := block.inner("source")).take("type") == "text":
        source.accept(["media_type"])
        return "\n".join(filter(None, (block.optional("title", str), source.optional("data", str))))
    return read_part(block)


def _read_result(block: Body) -> str:
    is_list = isinstance(block.take("content"), list)
    text = "\n".join(map(_read_block, block.each("content"))) if is_list else read_content(block)
    return f"Error: {text}" if block.take("is_error") else text


def read_message(item: Body) -> list[Message]:
    """Tool results come inside a user's message, and become messages of their own before it."""
    message: Message = {"role": read_role(item)}
    if not isinstance(item.take("content"), list):
        return [message | {"content": read_content(item)}]
    results = []
    texts = []
    for block in item.each("content"):
        block.accept(("cache_control", "signature", "caller", "parsed_output"))
        match block.optional("type", str):
            case "tool_result":
                results.append(
                    {
                        "role": "tool",
                        "tool_call_id": block.required("tool_use_id", str),
                        "content": _read_result(block),
                    }
                )
            case "tool_use":
                call = tool_call(block.optional("id", str), block.required("name", str), block.optional("input", dict))
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                message["reasoning_content"] = block.optional("thinking", str) or ""
            case "redacted_thinking" | "server_tool_use" | "web_search_tool_result":
                block.drop()
            case _:
                texts.append(_read_block(block))
    return results + ([message | {"content": "\n".join(texts)}] if texts or not results else [])


def given_options(body: Body, thinking: Body) -> Found:
    """The options that Messages spells in a way of its own."""
    tools: list[Tool] = []
    for item in body.each("tools"):
        item.accept(("cache_control", "eager_input_streaming"))
        if item.take("type") in (None, "custom"):
            tools.append(read_tool(item, "input_schema"))
        else:  # hosted by Anthropic, or defined only in its models' training
            item.drop()
    given: Found = {"tools": (tools or None, "tools"), "tool_choice": (None, "tool_choice")}
    if choice := body.inner("tool_choice"):
        if (mode := choice.required("type", str)) not in _MODES:
            raise RequestError("tool_choice.type must be auto, any, tool or none", "tool_choice.type")
        names = (choice.required("name", str),) if mode == "tool" else ()
        given["tool_choice"] = (ToolChoice(_MODES[mode], names, bool(names)), "tool_choice")  # type: ignore[arg-type]
        if choice.take("disable_parallel_tool_use"):
            given["parallel_tool_calls"] = (False, "tool_choice")
    config = body.inner("output_config")
    shapes = [*typed_format(config.inner("format")), *typed_format(body.inner("output_format")), *each_format(body)]
    given["output_format"] = only_format(shapes) or (None, "")
    for option, holder, name in (
        ("reasoning_effort", config, "effort"),
        ("thinking_token_budget", thinking, "budget_tokens"),
    ):
        if (value := holder.take(name)) is not None:
            given[option] = (value, holder.path(name))
    return given
