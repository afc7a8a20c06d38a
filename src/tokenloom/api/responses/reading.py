"""The items and tools of a Responses request."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokenloom.api.bodies import Json
from tokenloom.chat.messages import Message, last_question, read_content, read_role, read_text, tool_call
from tokenloom.options import Body, Tool
from tokenloom.options.tools import ToolList, check_name, flat_name, read_custom_tool, read_tool

# A message with this role holds tools that came as an item. It is stored with the rest, and never rendered.
TOOLS_ROLE = "tools"
_BOOKKEEPING = ("id", "status", "phase", "logprobs", "encrypted_content", "parsed_arguments", "provider_data")


class Toolbox:
    """A request's tools, with namespaces flattened into their names."""

    def __init__(self) -> None:
        self.tools = ToolList()
        self.identities: dict[str, Json] = {}  # by flat name: an output item's type, name and namespace

    def add(self, item: Body, namespace: str | None = None) -> None:
        kind = item.take("type") or "function"
        if kind == "namespace" and namespace is None and item.count("name", str) and item.count("tools", list):
            item.accept(["description"])
            for inner in item.each("tools", lenient=True):
                self.add(inner, item.required("name", str))
        elif kind not in ("function", "custom"):  # hosted by OpenAI, or unreadable
            item.drop()
        elif tool := self.tools.add(item, partial(_read_tool, namespace)):
            identity = {"type": "custom_tool_call" if tool.is_custom else "function_call", "name": item.take("name")}
            self.identities[tool.name] = identity | ({"namespace": namespace} if namespace else {})

    def add_stored(self, messages: list[Message]) -> None:
        for message in messages:
            for item in Body(message).each("tools", lenient=True) if message["role"] == TOOLS_ROLE else ():
                self.add(item)


def _read_tool(namespace: str | None, item: Body) -> Tool:
    tool = read_custom_tool(item) if item.take("type") == "custom" else read_tool(item)
    return replace(tool, name=check_name(flat_name(namespace, tool.name), item.path("name")))


def add_items(
    messages: list[Message], items: list[Body], toolbox: Toolbox, stored_item: Callable[[Body], Json]
) -> None:
    """The reasoning, text and calls of one turn come as separate items, and are joined into one message.

    `stored_item` finds the item that a reference names.
    """
    question = last_question(items)
    for item in items:
        is_bare_id = item.has("id") and not any(map(item.has, ("type", "role")))
        if item.take("type") == "item_reference" or is_bare_id:
            item = Body(stored_item(item))
        item.accept(_BOOKKEEPING)
        kind = item.optional("type", str) or "message"
        if kind == "message" and (role := read_role(item)) != "assistant":
            messages.append({"role": role, **read_content(item, is_question=item is question).fields()})
        elif kind == "message":
            _turn(messages, "content", "tool_calls")["content"] = read_text(item)
        elif kind == "reasoning":
            _add_reasoning(messages, item)
        elif kind in ("function_call", "custom_tool_call"):
            name = flat_name(item.optional("namespace", str), item.required("name", str))
            arguments = (
                item.take("arguments") if kind == "function_call" else {"input": item.optional("input", str) or ""}
            )
            _turn(messages).setdefault("tool_calls", []).append(
                tool_call(item.optional("call_id", str), name, arguments)
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            names = {"tool_call_id": item.optional("call_id", str), "name": item.optional("name", str)}
            given = {key: value for key, value in names.items() if value}
            messages.append({"role": "tool", **given, **read_content(item, "output").fields()})
        elif kind in ("additional_tools", "tool_search_output"):
            item.accept(("role", "call_id", "execution"))
            for tool in item.each("tools", lenient=True):
                toolbox.add(tool)
            messages.append({"role": TOOLS_ROLE, "tools": item.take("tools") or []})
        else:  # the trace of a hosted tool
            item.drop()


def _add_reasoning(messages: list[Message], item: Body) -> None:
    parts = item.each("content") or item.each("summary")
    item.accept(["summary"])
    for part in parts:
        part.accept(["type"])
    if text := "\n".join(part.optional("text", str) or "" for part in parts):
        _turn(messages, "content", "tool_calls", "reasoning_content")["reasoning_content"] = text


def _turn(messages: list[Message], *lacking: str) -> Message:
    """The assistant's last message, or a new one if that has any of these parts already."""
    if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(part) for part in lacking):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
