"""From a conversation to a prompt, and to what the answer may then hold."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.options import Options, Tool
from tokenloom.text import reasoning, tool_formats
from tokenloom.text.messages import Message, tool_call
from tokenloom.text.reasoning import Thinking
from tokenloom.text.template import Template, TemplateOverrun, TemplateRefusal
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tool_formats.base import ToolFormat
from tokenloom.text.tool_formats.fallback import FALLBACK, spell_out

_CUT = "7391046528" * 3  # marks where a message that is to be continued ends


@dataclass(frozen=True)
class Rendered:
    text: str  # shielded: see Tokenizer.encode_shielded
    thinking: Thinking | None


class Chat:
    """`tool_format` and `thinking` name a format, or are "auto" to take it from the template."""

    def __init__(
        self, templates: Mapping[str, Template], tokenizer: Tokenizer, tool_format: str = "auto", thinking: str = "auto"
    ) -> None:
        self.template = templates["default"]
        self._tool_template = templates.get("tool_use", self.template)
        self._tokenizer = tokenizer
        detected = self._detect_tool_format()
        self.tool_format: ToolFormat = tool_formats.FORMATS.get(tool_format) or detected or FALLBACK
        named = tool_format in tool_formats.FORMATS and "tools" in self._tool_template.variables
        self._native_tools = self.tool_format is not FALLBACK and (self.tool_format is detected or named)
        self.thinking = reasoning.detect(self.template.source) if thinking == "auto" else reasoning.STYLES.get(thinking)
        markers = (self.thinking.opening, self.thinking.closing) if self.thinking else ()
        tokenizer.vocabulary.treat_as_text((*markers, *self.tool_format.markers))

    def render(self, messages: Sequence[Message], options: Options) -> Rendered:
        shielded = [self._shield(message, message["role"] in ("user", "tool")) for message in messages]
        tools = [self._shield(_declaration(tool), True) for tool in options.tools]
        template = self._tool_template if tools and self._native_tools else self.template
        if not self._native_tools:
            shielded, tools = spell_out(shielded, tools, self.tool_format), []
        variables = {**self._variables(options), "tools": tools or None, "add_generation_prompt": False}
        if options.continue_final_message:
            return self._continue(template, shielded, variables)
        text = self._run(template, shielded, variables | {"add_generation_prompt": options.add_generation_prompt})
        if self.thinking is None:
            return Rendered(text, None)
        markers = (self.thinking.opening, self.thinking.closing)
        return Rendered(text, self.thinking.after(next((m for m in markers if text.rstrip().endswith(m)), "")))

    def thinking_budget(self, options: Options) -> int | None:
        if options.thinking_token_budget is not None or "reasoning_effort" in self.template.variables:
            return options.thinking_token_budget
        return reasoning.BUDGETS.get(options.reasoning_effort or "")

    def knows(self, variable: str) -> bool:
        return variable in self.template.variables

    def ignored(self, options: Options) -> list[str]:
        """The options that this template gives no way to act."""
        known = (self.template.variables | self._tool_template.variables) - {
            "messages",
            "tools",
            "add_generation_prompt",
        }
        names = [f"chat_template_kwargs.{name}" for name in options.chat_template_kwargs if name not in known]
        if self.thinking is None and options.thinking_token_budget:
            names.append("thinking_token_budget")
        if self.thinking is None and options.reasoning_effort not in (None, "none") and "reasoning_effort" not in known:
            names.append("reasoning_effort")
        return names

    def _variables(self, options: Options) -> dict[str, Any]:
        variables: dict[str, Any] = {**self._tokenizer.named_tokens, "documents": None}
        if effort := options.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        extra: dict[str, Any] = self._shield(options.chat_template_kwargs, True)
        return variables | extra

    def _continue(self, template: Template, messages: list[Message], variables: dict[str, Any]) -> Rendered:
        content = messages[-1]["content"]
        text = self._run(template, [*messages[:-1], {**messages[-1], "content": content + _CUT}], variables)
        if _CUT not in text:
            raise RequestError("the chat template leaves out the message to continue", "continue_final_message")
        thinking = self.thinking and self.thinking.after(content)
        return Rendered(text[: text.rindex(_CUT)], thinking if thinking and thinking.opened else None)

    def _run(self, template: Template, messages: list[Message], variables: dict[str, Any]) -> str:
        refusals = []
        for variant in _adaptations([self._for_template(message) for message in messages]):
            try:
                text = template.render({**variables, "messages": variant})
            except TemplateRefusal as refusal:
                refusals.append(self._tokenizer.unshield(str(refusal)))
                if isinstance(refusal, TemplateOverrun):
                    break
                continue
            # Some templates pass over a system message that is not the first, without a word.
            if all(m["content"].strip() in text for m in variant[1:] if m["role"] == "system"):
                return text
        raise RequestError(f"the chat template refuses these messages: {refusals[0][:500]}", "messages")

    def _for_template(self, message: Message) -> Message:
        message = dict(message)
        if thought := message.get("reasoning_content"):
            message |= {"thinking": thought, "reasoning": thought}
        if self.tool_format.short_ids and "tool_calls" in message:
            message["tool_calls"] = [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]
        if self.tool_format.short_ids and message["role"] == "tool":
            message["tool_call_id"] = _short_id(message.get("tool_call_id") or message.get("name", ""))
        return message

    def _shield(self, value: Any, markup_too: bool) -> Any:
        if isinstance(value, str):
            return self._tokenizer.shield(value, markup_too)
        if isinstance(value, dict):
            return {self._shield(key, markup_too): self._shield(item, markup_too) for key, item in value.items()}
        return [self._shield(item, markup_too) for item in value] if isinstance(value, list) else value

    def _detect_tool_format(self) -> ToolFormat | None:
        """Has the template render a call, and sees which format that is."""
        name, arguments = "probe_name", {"probe_key": "probe value"}
        schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
        messages = [
            {"role": "user", "content": "Probe."},
            {"role": "assistant", "content": "", "tool_calls": [tool_call("abcdefghi", name, arguments)]},
            {"role": "tool", "content": "Done.", "tool_call_id": "abcdefghi"},
        ]
        variables = {"messages": messages, "tools": [_declaration(Tool(name, "A probe.", schema))]}
        try:
            text = self._tool_template.render({**self._tokenizer.named_tokens, **variables})
        except TemplateRefusal:
            return None
        return tool_formats.recognize(text, name, arguments) if "A probe." in text else None


def _declaration(tool: Tool) -> dict[str, Any]:
    described = {} if tool.description is None else {"description": tool.description}
    if tool.grammar is not None:
        described = {
            "description": f"{tool.description or ''}\nIts input follows this grammar:\n{tool.grammar.value}".lstrip()
        }
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": parameters}}


def _short_id(call_id: str) -> str:
    return call_id if len(call_id) == 9 and call_id.isalnum() else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _adaptations(messages: list[Message]) -> Iterator[list[Message]]:
    """The conversation as it is, then in forms that stricter templates accept."""
    yield messages
    system = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    for role in ("system", "user"):
        yield _alternating([{"role": role, "content": text} for text in system] + rest)


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbouring messages of one role."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool" and "tool_calls" not in merged[-1]:
            message = {**message, "content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
