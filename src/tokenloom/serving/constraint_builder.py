"""From a request's schema, tools and thinking to what constrains its answers."""

from dataclasses import dataclass, replace

from tokenloom.chat.layout import ReplyLayout, ReplyStart
from tokenloom.chat.renderer import Chat
from tokenloom.decoding.closing import Closer
from tokenloom.decoding.closing_hints import closing_hints
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.guide import Constraints
from tokenloom.errors import RequestError
from tokenloom.options import Options, OutputFormat
from tokenloom.serving.prefill import begun_json_in
from tokenloom.serving.prompt_builder import BuiltPrompt
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class BuiltConstraints:
    """What an answer may hold, and the fields or keywords that have no say in it."""

    layout: ReplyLayout
    constraints: tuple[Constraints, ...]  # see GenerationParams
    ignored: tuple[str, ...] = ()


class ConstraintBuilder:
    """Any thread may use it. It raises a RequestError for a constraint that cannot be compiled or met."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat | None, compiler: GrammarCompiler) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._compiler = compiler

    def build(self, options: Options, prompt: BuiltPrompt, max_tokens: int, num_choices: int) -> BuiltConstraints:
        """`num_choices` is how many choices may run under these constraints at once."""
        layout = self._layout(options, prompt.start)
        thinking = layout.start.thinking
        budget = self._chat.thinking_budget(options) if self._chat and thinking else None
        constraints = Constraints(None, thinking, budget)
        output = options.output_format
        ignored = []
        if output is not None and layout.must_call:
            ignored.append(output.param)
            output = None
        if output is None and layout.calls is None:
            return BuiltConstraints(layout, (constraints,))

        compiled = self._compiler.compile(output, layout, num_choices)
        if output is not None and prompt.begun and thinking is None:
            begun = self._begun(prompt.begun, output, compiled.grammars[0])
            for each in compiled.grammars:
                each.advance(begun)
        if options.close_json:
            closer = Closer(self._tokenizer, closing_hints(output, compiled.answer, compiled.layout))
            shortest = _shortest(closer, compiled.grammars[0], max_tokens)
            share = (max_tokens - len(shortest)) // 2  # thinking that took it all would leave a valid, empty answer
            budget = (share if budget is None else min(budget, share)) if thinking else None
            constraints = Constraints(None, thinking, budget, closer, shortest)
        all_constraints = tuple(replace(constraints, grammar=each) for each in compiled.grammars)
        return BuiltConstraints(compiled.layout, all_constraints, (*compiled.ignored, *ignored))

    def _begun(self, message: str, output: OutputFormat, grammar: Grammar) -> list[int]:
        """How far a message that is to be continued has got into the constraint. Prose before it counts for nothing."""
        if self._chat is not None and self._chat.reply.thinking is not None:
            _, closing, answer = message.rpartition(self._chat.reply.thinking.closing)
            message = answer.lstrip("\n") if closing else message
        begun_json = begun_json_in(message) if output.kind == "json" else None
        tokens = self._tokenizer.encode_bytes((begun_json or message).encode())
        if grammar.count_valid(tokens) == len(tokens):
            return tokens
        if begun_json is not None:
            raise RequestError(f"the message to continue is not the start of an answer to {output.param}", "messages")
        return []

    def _layout(self, options: Options, start: ReplyStart) -> ReplyLayout:
        choice = options.tool_choice
        by_name = {tool.name: tool for tool in options.tools}
        if missing := [name for name in choice.names if name not in by_name]:
            raise RequestError(f"tool_choice names {missing[0][:80]!r}, which is not among the tools", "tool_choice")
        if choice.mode == "required" and not by_name:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if not by_name or self._chat is None:
            return ReplyLayout(start)
        if choice.mode == "none":
            return ReplyLayout(start, banned=() if options.output_format else tuple(self._chat.reply.call_openings))
        if start.thinking is not None and options.output_format is None:
            start = replace(start, thinking=replace(start.thinking, skipped_by=self._chat.reply.calls.trigger))
        return ReplyLayout(
            start,
            self._chat.reply.calls,
            tools=tuple(by_name[name] for name in dict.fromkeys(choice.names or by_name)),
            prose=choice.mode == "auto" and options.output_format is None,
            many_calls=options.parallel_tool_calls and not choice.single,
            must_call=choice.mode == "required",
        )


def _shortest(closer: Closer, grammar: Grammar, max_tokens: int) -> list[int]:
    shortest = closer.first(grammar, max_tokens)
    if shortest is None:
        raise RequestError("close_json: no way to finish an answer to this constraint was found", "close_json")
    if len(shortest) > max_tokens:
        message = (
            f"close_json: the shortest valid answer takes {len(shortest)} tokens, and max_tokens leaves {max_tokens}"
        )
        raise RequestError(message, "max_tokens")
    return shortest
