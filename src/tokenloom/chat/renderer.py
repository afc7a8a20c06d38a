"""From a conversation to a prompt, and to the state in which that leaves the answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenloom.chat import history, tool_prompt
from tokenloom.chat.detection import ChatFormat, TemplateUse
from tokenloom.chat.families import FALLBACK
from tokenloom.chat.image_marks import ImageMarks
from tokenloom.chat.layout import ReplyStart
from tokenloom.chat.messages import Message
from tokenloom.chat.probe import tool_variables
from tokenloom.chat.switches import BUDGET_VARIABLE, BUDGETS
from tokenloom.chat.template import Template, TemplateOverrun, TemplateRefusal
from tokenloom.errors import RequestError
from tokenloom.options import Options
from tokenloom.options.thinking import SWITCH_VARIABLES
from tokenloom.text.shield import Author
from tokenloom.text.tokenizer import Tokenizer

_CUT = "7391046528" * 3  # marks where a message that is to be continued ends
_OURS = {"messages", "tools", "add_generation_prompt"}

Declarations = list[dict[str, Any]]
Run = Callable[[list[Message], dict[str, Any]], str]  # from messages and the template's variables to a prompt


@dataclass(frozen=True)
class Rendered:
    """A conversation as a prompt."""

    text: str  # shielded: see Tokenizer.encode_shielded
    start: ReplyStart


class Chat:
    """Renders conversations in one model's format. Any thread may use it.

    `bos` is put before a prompt that does not begin with it.
    """

    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer, bos: str = "") -> None:
        self.format = chat_format
        self.template = chat_format.without_tools.template
        self.reply = chat_format.reply
        self._tokenizer = tokenizer
        self._bos = bos

    def render(self, messages: Sequence[Message], options: Options, marks: ImageMarks | None = None) -> Rendered:
        """Raises a RequestError if the template takes the messages in no form that we can give them."""
        shielded = [self._shield(message, _author_of(message)) for message in messages]
        tools = [self._shield(tool_prompt.tool_declaration(tool), Author.USER) for tool in options.tools]
        variables = self._variables(options)
        run = partial(self._run, tools, marks)
        if not options.continue_final_message:
            text = run(shielded, variables | {"add_generation_prompt": options.add_generation_prompt})
            return Rendered(text, self._start_after(text))

        if messages[-1]["role"] == "assistant":
            shielded[-1]["content"] = self._shield(messages[-1]["content"], Author.MODEL)
        return self._continue(run, shielded, variables)

    def thinking_budget(self, options: Options) -> int | None:
        """The request's own budget; or one for its effort, if the template has no use for an effort."""
        if options.thinks is False:
            return 0
        if options.thinking_token_budget is not None or self.format.switches.efforts:
            return options.thinking_token_budget
        return BUDGETS.get(options.reasoning_effort or "")

    def ignored(self, options: Options) -> list[str]:
        """The options that this template gives no way to act."""
        switches = self.format.switches
        can_think = self.reply.thinking is not None or bool(switches.on or switches.efforts)
        known = (self.template.variables | self.format.with_tools.template.variables) - _OURS
        if can_think or not options.thinks:
            known |= set(SWITCH_VARIABLES)
        names = [f"chat_template_kwargs.{name}" for name in options.chat_template_kwargs if name not in known]
        if self.reply.thinking is None and options.thinking_token_budget:
            names.append("thinking_token_budget")
        if not can_think and options.reasoning_effort not in (None, "none"):
            names.append("reasoning_effort")
        elif not can_think and options.enable_thinking and not names:
            names.append("enable_thinking")
        return names

    def _continue(self, run: Run, messages: list[Message], variables: dict[str, Any]) -> Rendered:
        *earlier, last = messages
        style = self.reply.thinking
        envelopes = self.reply.envelopes
        if earlier and style is not None and (thinking := style.after(last["content"])) and thinking.opened:
            # A template would take the message for an answer, and put an empty thought before it.
            text = run(earlier, variables | self.format.switches.on | {"add_generation_prompt": True})
            text = text.rstrip().removesuffix(style.opening) if text.rstrip().endswith(style.opening) else text
            return Rendered(text + last["content"], ReplyStart(thinking, envelopes))

        marked = [*earlier, {**last, "content": last["content"] + _CUT}]
        text, found, _ = run(marked, variables | {"add_generation_prompt": False}).rpartition(_CUT)
        if not found:
            raise RequestError("the chat template leaves out the message to continue", "continue_final_message")
        before = text.removesuffix(last["content"])
        if style is not None and before != text and before.rstrip().endswith(style.opening):  # but it is an answer
            text = before + ("" if style.closing in last["content"] else style.ending.lstrip()) + last["content"]
        return Rendered(text, ReplyStart(None, envelopes, is_in_envelope=bool(envelopes)))

    def _variables(self, options: Options) -> dict[str, Any]:
        effort = None if options.reasoning_effort == "none" else options.reasoning_effort
        switched = self.format.switches.variables(options.thinks, effort)
        if options.thinks is not False and options.thinking_token_budget and BUDGET_VARIABLE in self.format.switches.on:
            switched = switched | {BUDGET_VARIABLE: options.thinking_token_budget}
        extra: dict[str, Any] = self._shield(options.chat_template_kwargs, Author.USER)
        overruled = {name: switched[name] for name in SWITCH_VARIABLES if name in switched}
        return {**self._tokenizer.named_tokens, "documents": None, **switched, **extra, **overruled}

    def _start_after(self, prompt: str) -> ReplyStart:
        thinking = self.reply.thinking
        envelopes = self.reply.envelopes
        if envelopes and prompt.endswith(envelopes[0].opening):
            return ReplyStart(None, envelopes, is_in_envelope=True)
        ending = prompt.rstrip()
        if thinking is not None and ending.endswith(thinking.opening):
            thinking = replace(thinking, opened=True)
        elif thinking is not None and ending.endswith(thinking.closing) and not thinking.is_message:
            thinking = None
        return ReplyStart(thinking, envelopes)

    def _run(
        self, tools: Declarations, marks: ImageMarks | None, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        use = self.format.with_tools if tools else self.format.without_tools
        refusals = []
        for given in self._attempts(use, messages, tools):
            try:
                render = partial(_render, use.template, variables | given)
                text = marks.render(render, given["messages"]) if marks else render(given["messages"])
            except TemplateRefusal as refusal:
                refusals.append(self._tokenizer.shield.remove(str(refusal)))
                if isinstance(refusal, TemplateOverrun):
                    break
            else:
                if empty := use.traits.empty_thought:  # with thinking off, the template has written one too
                    text = text.replace(empty * 2, empty)
                return text if text.startswith(self._bos) else self._bos + text
        raise RequestError(f"the chat template refuses these messages: {refusals[0][:500]}", "messages")

    def _attempts(self, use: TemplateUse, messages: list[Message], tools: Declarations) -> Iterator[dict[str, Any]]:
        """The conversation as the template is known to take it, and then in forms that ask less and less of it."""
        calls = self.reply.calls
        is_coached = self.reply.name == FALLBACK.name
        after_results = tool_prompt.COACHING_AFTER_RESULTS if is_coached else ""

        def attempt(messages: list[Message], traits: history.HistoryTraits, listed: Declarations) -> dict[str, Any]:
            if tools and not listed:
                messages = tool_prompt.with_tools_described(messages, tools, calls, is_coached)
            adapted = history.adapt(messages, traits, calls, after_results)
            return {"messages": adapted, **tool_variables(use.template, listed)}

        listed = tools if self.format.lists_tools else []
        yield attempt(messages, use.traits, listed)
        if listed:
            listed = list(map(tool_prompt.plain_declaration, listed))
            yield attempt(messages, use.traits, listed)
        mended = history.mended(messages)
        if mended != messages:
            yield attempt(mended, use.traits, tools if listed else [])
            yield attempt(mended, use.traits, listed) | {"tools": listed}
        flat = replace(use.traits, writes_calls=False, writes_results=False, wants_alternation=True)
        flat = replace(flat, takes_late_system=False, takes_answer_first=False, takes_empty_answer=False)
        yield attempt(messages, flat, listed) | {"tools": listed}
        yield attempt(messages, replace(flat, takes_system=False), []) | {"tools": []}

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


def _render(template: Template, variables: dict[str, Any], messages: list[Message]) -> str:
    return template.render(variables | {"messages": messages})


def _author_of(message: Message) -> Author:
    return Author.USER if message["role"] in ("user", "tool") else Author.SYSTEM
