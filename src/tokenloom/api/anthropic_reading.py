"""The system prompt, blocks and tools of a Messages request."""

from tokenloom.chat.content import Content, joined
from tokenloom.chat.messages import Message, read_content, read_part, read_role, read_text, tool_call
from tokenloom.errors import RequestError
from tokenloom.options import Body, Tool, ToolChoice
from tokenloom.options.formats import each_format, only_format, typed_format
from tokenloom.options.reading import Found
from tokenloom.options.tools import ToolList, read_tool

# Claude Code starts its system prompt with this and a changing hash, which would spoil every prefix.
BILLING_LINE = "x-anthropic-billing-header:"
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def read_system(body: Body) -> str:
    if not isinstance(body.take("system"), list):
        return read_text(body, "system")
    texts = []
    for block in body.each("system"):
        if (text := read_part(block, has_images=False).text).startswith(BILLING_LINE) and "\n" not in text.strip():
            block.drop()
        else:
            texts.append(text)
    return "\n".join(texts)


def _read_block(block: Body, is_question: bool = False, has_images: bool = True) -> Content:
    kind = block.take("type")
    if kind == "tool_reference":
        return Content(f"The tool {block.required('tool_name', str)} is available.")
    if kind == "search_result":
        block.accept(("cache_control", "citations"))
        return Content(_lines(block.optional("title", str), block.optional("source", str), read_text(block)))
    if kind == "document" and (source := block.inner("source")).take("type") in ("text", "content"):
        block.accept(("cache_control", "citations"))
        source.accept(["media_type"])
        content = Content(source.optional("data", str) or "") or read_content(
            source, "content", is_question, has_images
        )
        heading = Content(_lines(block.optional("title", str), block.optional("context", str)))
        return joined(filter(None, (heading, content)))
    return read_part(block, is_question, has_images)


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))


def _change_tools(block: Body, tools: ToolList) -> str:
    """Applies a `tool_addition` or a `tool_removal`, and says so to the model."""
    change = block.inner("tool")
    change.accept(("type", "server_name"))
    name = change.optional("name", str)
    if block.take("type") == "tool_removal":
        tools.remove(name or "")
        return f"The tool {name} is no longer available." if name else ""
    if (definition := change.inner("definition")) and (tool := _add_tool(definition, tools)):
        name = tool.name
    return f"The tool {name} is available." if name else ""


def _add_tool(item: Body, tools: ToolList) -> Tool | None:
    item.accept(("cache_control", "eager_input_streaming"))
    if item.take("type") in (None, "custom"):
        return tools.add(item, lambda tool: read_tool(tool, "input_schema"))
    item.drop()  # hosted by Anthropic, or defined only in its models' training
    return None


def read_tools(body: Body) -> ToolList:
    tools = ToolList()
    for item in body.each("tools", lenient=True):
        _add_tool(item, tools)
    return tools


def _read_result(block: Body) -> Content:
    is_list = isinstance(block.take("content"), list)
    content = joined(map(_read_block, block.each("content"))) if is_list else read_content(block)
    return content.after("Error: ") if block.take("is_error") else content


def read_message(item: Body, tools: ToolList, is_question: bool) -> list[Message]:
    """Tool results come inside a user's message, and become messages of their own before it."""
    message: Message = {"role": read_role(item)}
    if not isinstance(item.take("content"), list):
        return [message | read_content(item).fields()]
    results = []
    parts = []
    thoughts = []
    for block in item.each("content"):
        block.accept(("cache_control", "signature", "caller", "parsed_output"))
        match block.optional("type", str):
            case "tool_result":
                call_id = block.required("tool_use_id", str)
                results.append({"role": "tool", "tool_call_id": call_id, **_read_result(block).fields()})
            case "tool_use":
                call = tool_call(block.optional("id", str), block.required("name", str), block.optional("input", dict))
                message.setdefault("tool_calls", []).append(call)
            case "thinking":
                thoughts.append(block.optional("thinking", str))
            case "redacted_thinking" | "server_tool_use" | "web_search_tool_result":
                block.drop()
            case "tool_addition" | "tool_removal":
                parts.append(Content(_change_tools(block, tools)))
            case _:
                parts.append(_read_block(block, is_question, has_images=message["role"] != "assistant"))
    if any(thoughts):
        message["reasoning_content"] = _lines(*thoughts)
    return results + ([message | joined(parts).fields()] if parts or not results else [])


def given_options(body: Body, tools: ToolList) -> Found:
    """The options that Messages spells in a way of its own."""
    given: Found = {"tools": (tools.finish(), "tools"), "tool_choice": (None, "tool_choice")}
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
    if (effort := config.take("effort")) is not None:
        given["reasoning_effort"] = (effort, config.path("effort"))
    return given
