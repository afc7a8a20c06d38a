"""Checks a request and does its slow preparation, on the caller's thread. Whatever can be refused is refused here."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenloom.decoding.closing import Closer, literals_in
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.guide import Constraints
from tokenloom.decoding.processors import ProcessorContext, ProcessorKind, Processors
from tokenloom.decoding.rules import TokenRules, check_tokens
from tokenloom.engine.choice import Choice
from tokenloom.engine.request import EncodedPrompt, Request
from tokenloom.engine.settings import EngineSettings
from tokenloom.engine.stats import Stats
from tokenloom.errors import RequestError
from tokenloom.events import Token
from tokenloom.options import Options
from tokenloom.text.chat import Chat, Rendered
from tokenloom.text.messages import Message
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.reasoning import Thinking
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tool_formats.qwen3_coder import AFTER_VALUE

_CHAT_ONLY = [
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "thinking_token_budget",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
]


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    param: str = "messages"


@dataclass(frozen=True)
class RawPrompt:
    """A prompt as it is to be fed, control tokens and all."""

    content: str | list[int]
    add_special_tokens: bool = True
    param: str = "prompt"


@dataclass(frozen=True)
class Prepared:
    choices: list[Choice]  # the n choices of the first prompt, then those of the next
    ignored: list[str]
    prompt_tokens: int  # in the first prompt


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: Chat | None,
        context: int,
        settings: EngineSettings,
        processors: Mapping[str, ProcessorKind],
        baseline: Options,
        stats: Stats,
        invariant: bool = True,
    ) -> None:
        self._invariant = invariant
        self.tokenizer, self.chat, self.context = tokenizer, chat, context
        self._settings = settings
        self._processors = processors
        self._baseline = baseline
        self._stats = stats
        self._compiler = GrammarCompiler(tokenizer, settings.max_grammar_size, settings.max_grammar_seconds)

    def prepare(
        self, inputs: Sequence[Conversation | RawPrompt], options: Options, owner: Hashable = None, lora_id: int = 0
    ) -> Prepared:
        self._check_sizes(len(inputs), options)
        encoded = [self._encode(item, options) for item in inputs]
        is_chat = isinstance(inputs[0], Conversation)
        ignored = self._unusable(options, is_chat)
        choices: list[Choice] = []
        requests: dict[tuple[Thinking | None, str, int], Request] = {}
        for item, (tokens, thinking) in zip(inputs, encoded, strict=True):
            prompt = EncodedPrompt(tokens, self._remaining_tokens(len(tokens), options, item.param))
            begun = (
                item.messages[-1]["content"]
                if isinstance(item, Conversation) and options.continue_final_message
                else ""
            )
            key = (thinking, begun, prompt.remaining_tokens if options.close_json else 0)
            if key not in requests:
                requests[key] = self._request(
                    options, thinking, begun, prompt.remaining_tokens, (owner, lora_id), ignored
                )
            self._describe(prompt, item, requests[key])
            choices += [Choice(requests[key], prompt, len(choices) + n, n, self._stats) for n in range(options.n)]
        return Prepared(choices, list(dict.fromkeys(ignored)), len(encoded[0][0]))

    def render(self, conversation: Conversation, options: Options) -> Rendered:
        if self.chat is None:
            message = "this model has no chat template: use /v1/completions, or start the server with --chat-template"
            raise RequestError(message, conversation.param)
        if len(conversation.messages) > self._settings.max_messages:
            raise RequestError(f"there are more than {self._settings.max_messages} messages", conversation.param)
        return self.chat.render(conversation.messages, options)

    def _may_speculate(self, options: Options) -> bool:
        """Where a step's shape changes the bits, drafts would keep a seed from repeating."""
        return self._settings.speculation and (self._invariant or options.seed is None)

    def _check_sizes(self, prompts: int, options: Options) -> None:
        settings = self._settings
        for param, count, most, what in (
            ("n", prompts * options.n, settings.max_choices, "choices (n times prompts)"),
            ("tools", len(options.tools), settings.max_tools, "tools"),
            ("stop", len(options.stop), settings.max_stops, "stop strings"),
            ("banned_strings", len(options.banned_strings), settings.max_stops, "banned strings"),
            ("logit_bias", len(options.logit_bias), settings.max_biases, "logit_bias entries"),
            (
                "top_logprobs",
                max(options.logprobs or 0, options.prompt_logprobs or 0),
                settings.max_logprobs,
                "logprobs",
            ),
        ):
            if count > most:
                raise RequestError(f"the request has {count} {what}; the limit is {most}", param)
        if options.max_tokens is not None and options.min_tokens > options.max_tokens:
            raise RequestError(f"min_tokens is above the cap of {options.max_tokens} tokens", "min_tokens")

    def _unusable(self, options: Options, is_chat: bool) -> list[str]:
        """Refuses the options that cannot act here, or names them if the answer is right without them."""
        if is_chat and options.echo:
            raise RequestError("echo works only on /v1/completions; prompt_logprobs scores a chat", "echo")
        if not is_chat and options.tools:
            raise RequestError("tools need a conversation: use /v1/chat/completions", "tools")
        if options.close_json and not (options.output_format or options.tools or self._baseline.close_json):
            raise RequestError("close_json needs a schema, a grammar or tools", "close_json")
        ignored = [] if self._may_speculate(options) or not options.prediction else ["prediction"]
        if is_chat and self.chat is not None:
            own = self.chat.ignored(self._baseline)
            return ignored + [name for name in self.chat.ignored(options) if name not in own]
        return ignored + [name for name in _CHAT_ONLY if getattr(options, name) != getattr(self._baseline, name)]

    def _encode(self, item: Conversation | RawPrompt, options: Options) -> tuple[list[int], Thinking | None]:
        thinking = None
        if isinstance(item, Conversation):
            rendered = self.render(item, options)
            self.check_plausible(self.tokenizer.unshield(rendered.text), item.param)
            tokens, thinking = self.tokenizer.encode_shielded(rendered.text), rendered.thinking
        elif isinstance(item.content, str):
            self.check_plausible(item.content, item.param)
            tokens = self.tokenizer.encode(item.content, item.add_special_tokens)
        else:
            tokens = item.content
        check_tokens(tokens, self.tokenizer.vocabulary.size, item.param)
        if not tokens:
            raise RequestError(f"{item.param} is empty, and this model has no token to start from", item.param)
        return tokens, thinking

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.vocabulary.data))

    def check_plausible(self, text: str, param: str) -> None:
        """Spares the tokenizer a text that cannot possibly fit."""
        if len(text) > 1 << 18 and (least := len(text) // self._longest_token) > self.context:
            raise self._too_long(f"at least {least}", param)

    def _remaining_tokens(self, length: int, options: Options, param: str) -> int:
        remaining_tokens = self.context - length
        if remaining_tokens < (0 if options.max_tokens == 0 else 1):
            raise self._too_long(str(length), param)
        return remaining_tokens if options.max_tokens is None else min(remaining_tokens, options.max_tokens)

    def _too_long(self, length: str, param: str) -> RequestError:
        message = (
            f"prompt is too long: it has {length} tokens, and this model's maximum context length is {self.context}"
        )
        return RequestError(f"{message} tokens, answer included", param, "context_length_exceeded")

    def _describe(self, prompt: EncodedPrompt, item: Conversation | RawPrompt, request: Request) -> None:
        tokenizer, text = self.tokenizer, item.content if isinstance(item, RawPrompt) else None
        if request.options.echo:
            prompt.text = text if isinstance(text, str) else tokenizer.decode(prompt.tokens)
        if request.prompt_alternatives is not None:
            is_text = isinstance(item, RawPrompt) and isinstance(text, str)
            add_special = isinstance(item, RawPrompt) and item.add_special_tokens
            prompt.offsets = (
                tokenizer.offsets(str(text), add_special) if is_text else tokenizer.decoded_offsets(prompt.tokens)
            )
            prompt.scores.append(Token(prompt.tokens[0], tokenizer.vocabulary.data[prompt.tokens[0]], None))

    def _request(
        self,
        options: Options,
        thinking: Thinking | None,
        begun: str,
        remaining_tokens: int,
        caller: tuple[Hashable, int],
        ignored: list[str],
    ) -> Request:
        tokenizer = self.tokenizer
        layout = self._layout(options, thinking)
        constraints = self._constraints(options, layout, begun, remaining_tokens, ignored)

        def make_processors(prompt_length: int) -> Processors:
            size, ends = tokenizer.vocabulary.size, tokenizer.end_tokens
            context = ProcessorContext(prompt_length, size, ends, tokenizer.encode_fragment, tokenizer.decode)
            return Processors(options.logits_processors, self._processors, context)

        # A prediction that is far longer than the context could never be followed to its end.
        prediction = (options.prediction or "")[: self.context * 16]
        return Request(
            options=options,
            tokenizer=tokenizer,
            rules=TokenRules(options, tokenizer, constrained=constraints.grammar is not None),
            layout=layout,
            constraints=constraints,
            make_processors=make_processors,
            prediction=tokenizer.encode_fragment(prediction) if prediction else [],
            owner=caller[0],
            lora_id=caller[1],
            speculation=self._may_speculate(options),
        )

    def _layout(self, options: Options, thinking: Thinking | None) -> ReplyLayout:
        choice, by_name = options.tool_choice, {tool.name: tool for tool in options.tools}
        if len(by_name) < len(options.tools):
            raise RequestError("tools: two of them have the same name", "tools")
        if missing := [name for name in choice.names if name not in by_name]:
            raise RequestError(f"tool_choice names {missing[0][:80]!r}, which is not among the tools", "tool_choice")
        if choice.mode == "required" and not by_name:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if choice.mode == "none" or not by_name or self.chat is None:
            return ReplyLayout(thinking)
        tools = tuple(by_name[name] for name in dict.fromkeys(choice.names or by_name))
        prose = choice.mode == "auto" and options.output_format is None
        many_calls = options.parallel_tool_calls and not choice.single
        return ReplyLayout(thinking, self.chat.tool_format, tools, prose, many_calls, choice.mode == "required")

    def _constraints(
        self, options: Options, layout: ReplyLayout, begun: str, remaining_tokens: int, ignored: list[str]
    ) -> Constraints:
        budget = self.chat.thinking_budget(options) if self.chat else None
        output = None if options.tool_choice.mode == "required" else options.output_format
        if output is None and layout.tool_format is None:
            return Constraints(None, layout.thinking, budget)
        grammar, unenforced = self._compiler.compile(output, layout)
        ignored += unenforced + ([options.output_format.param] if options.output_format and not output else [])
        if (
            begun and layout == ReplyLayout()
        ):  # if the message to continue is the start of a valid answer, go on from there
            tokens = self.tokenizer.encode_bytes(begun.encode())
            if grammar.count_valid(tokens) == len(tokens):
                grammar.advance(tokens)
        if not options.close_json:
            return Constraints(grammar, layout.thinking, budget)
        hints = literals_in([tool.parameters for tool in layout.tools], False)
        hints = itertools.chain(literals_in(output.value, output.kind != "json"), hints) if output else hints
        closer = Closer(
            self.tokenizer, [*([layout.thinking.closing] if layout.thinking else []), AFTER_VALUE], list(hints)
        )
        shortest = closer.first(grammar, remaining_tokens)
        if shortest is None:
            raise RequestError("close_json: no way to finish an answer to this constraint was found", "close_json")
        if len(shortest) > remaining_tokens:
            message = (
                f"close_json: the shortest valid answer takes {len(shortest)} tokens, "
                f"and max_tokens leaves {remaining_tokens}"
            )
            raise RequestError(message, "max_tokens")
        return Constraints(grammar, layout.thinking, budget, closer, shortest)
