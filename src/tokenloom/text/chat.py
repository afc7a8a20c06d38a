"""From a conversation to a prompt, and to what the answer may then hold."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.options import Options
from tokenloom.text import reasoning
from tokenloom.text.chat_format import ChatFormat, tool_declaration
from tokenloom.text.messages import Message
from tokenloom.text.reasoning import Thinking
from tokenloom.text.shield import Author
from tokenloom.text.template import Template, TemplateOverrun, TemplateRefusal
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tool_formats.fallback import spell_out

_CUT = "7391046528" * 3  # marks where a message that is to be continued ends


@dataclass(frozen=True)
class Rendered:
    """A conversation as a prompt."""

    text: str  # shielded: see Tokenizer.encode_shielded
    thinking: Thinking | None  # how the answer may think; None if it may not


class Chat:
    """Renders conversations in one model's format. Any thread may use it."""

    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self.template = chat_format.template
        self.tool_format = chat_format.tool_format
        self.thinking = chat_format.thinking
        self._format = chat_format
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Message], options: Options) -> Rendered:
        """Raises a RequestError if the template takes the messages in no form that we can give them."""
        shielded = [self._shield(message, _author_of(message)) for message in messages]
        if options.continue_final_message and messages[-1]["role"] == "assistant":
            shielded[-1]["content"] = self._shield(messages[-1]["content"], Author.MODEL)
        tools = [self._shield(tool_declaration(tool), Author.USER) for tool in options.tools]
        if not self._format.template_has_tools:
            shielded = spell_out(shielded, tools, self.tool_format)
            tools = []
        template = self._format.tool_template if tools else self.template
        variables = {**self._variables(options), "tools": tools or None, "add_generation_prompt": False}
        if options.continue_final_message:
            return self._continue(template, shielded, variables)
        text = self._run(template, shielded, variables | {"add_generation_prompt": options.add_generation_prompt})
        if self.thinking is None:
            return Rendered(text, None)
        for marker in (self.thinking.opening, self.thinking.closing):
            if text.rstrip().endswith(marker):
                return Rendered(text, self.thinking.after(marker))
        return Rendered(text, self.thinking)

    def thinking_budget(self, options: Options) -> int | None:
        """The request's own budget; or one for its effort, if the template has no use for an effort."""
        if options.thinking_token_budget is not None or "reasoning_effort" in self.template.variables:
            return options.thinking_token_budget
        return reasoning.BUDGETS.get(options.reasoning_effort or "")

    def knows(self, variable: str) -> bool:
        return variable in self.template.variables

    def ignored(self, options: Options) -> list[str]:
        """The options that this template gives no way to act."""
        known = (self.template.variables | self._format.tool_template.variables) - {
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
        extra: dict[str, Any] = self._shield(options.chat_template_kwargs, Author.USER)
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
                refusals.append(self._tokenizer.shield.remove(str(refusal)))
                if isinstance(refusal, TemplateOverrun):
                    break
                continue
            if _has_system_messages(text, variant):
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

    def _shield(self, value: Any, author: Author) -> Any:
        if isinstance(value, dict):
            return {self._shield(key, author): self._shield(item, author) for key, item in value.items()}
        if isinstance(value, list):
            return [self._shield(item, author) for item in value]
        if not isinstance(value, str):
            return value
        try:
            return self._tokenizer.shield.apply(value, author, self.template.max_characters)
        except OverflowError:
            message = f"the prompt would have more than {self.template.max_characters} characters"
            raise RequestError(message, "messages") from None


def _author_of(message: Message) -> Author:
    return Author.USER if message["role"] in ("user", "tool") else Author.SYSTEM


def _has_system_messages(text: str, messages: list[Message]) -> bool:
    """Some templates pass over a system message that is not the first, without a word."""
    place = 0
    for message in messages[1:]:
        if message["role"] == "system":
            place = text.find(message["content"].strip(), place)
            if place < 0:
                return False
    return True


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
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last is not None and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [{**run[-1], "content": "\n\n".join(message["content"] for message in run)} for run in runs]
