"""The items and tools of a Responses request."""

from dataclasses import dataclass, field, replace

from tokenloom.api.bodies import Json
from tokenloom.errors import RequestError
from tokenloom.options import Body, OutputFormat, Tool
from tokenloom.options.tools import check_name, read_tool
from tokenloom.text.messages import Message, read_content, read_role, tool_call

_FREE_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def add_items(messages: list[Message], items: list[Body]) -> None:
    """The reasoning, text and calls of one turn come as separate items, and are joined into one message."""
    for item in items:
        item.accept(("id", "status", "phase", "logprobs", "encrypted_content", "parsed_arguments", "provider_data"))
        kind = item.optional("type", str) or "message"
        if kind == "message" and (role := read_role(item)) != "assistant":
            messages.append({"role": role, "content": read_content(item)})
        elif kind == "message":
            _turn(messages, "content", "tool_calls")["content"] = read_content(item)
        elif kind == "reasoning":
            parts = item.each("content") or item.each("summary")
            item.accept(["summary"])
            for part in parts:
                part.accept(["type"])
            if text := "\n".join(part.optional("text", str) or "" for part in parts):
                _turn(messages, "content", "tool_calls", "reasoning_content")["reasoning_content"] = text
        elif kind in ("function_call", "custom_tool_call"):
            name = flat_name(item.optional("namespace", str), item.required("name", str))
            arguments = (
                item.take("arguments") if kind == "function_call" else {"input": item.optional("input", str) or ""}
            )
            _turn(messages).setdefault("tool_calls", []).append(
                tool_call(item.optional("call_id", str), name, arguments)
            )
        elif kind in ("function_call_output", "custom_tool_call_output"):
            messages.append(
                {"role": "tool", "tool_call_id": item.required("call_id", str), "content": read_content(item, "output")}
            )
        elif kind == "item_reference":
            raise RequestError(
                f"{item.path('type')}: send the item itself, or use previous_response_id", item.path("type")
            )
        else:  # the trace of a hosted tool
            item.drop()


def _turn(messages: list[Message], *lacking: str) -> Message:
    """The assistant's last message, or a new one if that has any of these parts already."""
    if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(part) for part in lacking):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


@dataclass
class Toolbox:
    """A request's tools, with namespaces flattened into their names."""

    tools: list[Tool] = field(default_factory=list)
    identities: dict[str, Json] = field(default_factory=dict)  # by flat name: an output item's type, name and namespace

    def add(self, item: Body, namespace: str | None = None) -> None:
        kind = item.optional("type", str) or "function"
        if kind == "namespace" and namespace is None:
            item.accept(["description"])
            for inner in item.each("tools"):
                self.add(inner, item.required("name", str))
        elif kind in ("function", "custom"):
            tool = read_tool(item)
            if kind == "custom":
                tool = replace(tool, parameters=_FREE_INPUT, grammar=_grammar(item.inner("format")))
            name = flat_name(namespace, tool.name)
            self.tools.append(replace(tool, name=check_name(name, item.path("name"))))
            identity = {"type": "function_call" if kind == "function" else "custom_tool_call", "name": tool.name}
            self.identities[name] = identity | ({"namespace": namespace} if namespace else {})
        else:  # hosted by OpenAI
            item.drop()


def _grammar(shape: Body) -> OutputFormat | None:
    if shape.take("type") in (None, "text"):
        return None
    is_regex = shape.required("syntax", str) == "regex"
    return OutputFormat(
        "regex" if is_regex else "grammar", shape.required("definition", str), param=shape.path("definition")
    )
