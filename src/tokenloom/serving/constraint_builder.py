"""From a request's schema, tools and thinking to what constrains its answers."""

from dataclasses import dataclass, replace

from tokenloom.decoding.closing import Closer, literals_in
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.guide import Constraints
from tokenloom.errors import RequestError
from tokenloom.options import Options, OutputFormat
from tokenloom.serving.prompt_builder import BuiltPrompt
from tokenloom.text.chat import Chat
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.reasoning import Thinking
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
        layout = self._layout(options, prompt.thinking)
        budget = self._chat.thinking_budget(options) if self._chat else None
        constraints = Constraints(None, layout.thinking, budget)
        output = options.output_format
        ignored = []
        if output is not None and layout.must_call:
            ignored.append(output.param)
            output = None
        if output is None and layout.tool_format is None:
            return BuiltConstraints(layout, (constraints,))

        grammars, unenforced = self._compiler.compile_several(output, layout, num_choices)
        grammar = grammars[0]
        if prompt.begun and layout == ReplyLayout():
            begun = self._tokenizer.encode_bytes(prompt.begun.encode())
            if grammar.count_valid(begun) == len(begun):  # it is the start of a valid answer, so go on from there
                for each in grammars:
                    each.advance(begun)
        if options.close_json:
            closer = self._closer(output, layout)
            constraints = replace(constraints, closer=closer, shortest=_shortest(closer, grammar, max_tokens))
        all_constraints = tuple(replace(constraints, grammar=each) for each in grammars)
        return BuiltConstraints(layout, all_constraints, (*unenforced, *ignored))

    def _layout(self, options: Options, thinking: Thinking | None) -> ReplyLayout:
        choice = options.tool_choice
        by_name = {tool.name: tool for tool in options.tools}
        if len(by_name) < len(options.tools):
            raise RequestError("tools: two of them have the same name", "tools")
        if missing := [name for name in choice.names if name not in by_name]:
            raise RequestError(f"tool_choice names {missing[0][:80]!r}, which is not among the tools", "tool_choice")
        if choice.mode == "required" and not by_name:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if choice.mode == "none" or not by_name or self._chat is None:
            return ReplyLayout(thinking)
        return ReplyLayout(
            thinking,
            self._chat.tool_format,
            tools=tuple(by_name[name] for name in dict.fromkeys(choice.names or by_name)),
            prose=choice.mode == "auto" and options.output_format is None,
            many_calls=options.parallel_tool_calls and not choice.single,
            must_call=choice.mode == "required",
        )

    def _closer(self, output: OutputFormat | None, layout: ReplyLayout) -> Closer:
        hints: list[str] = []
        if output is not None:
            hints += literals_in(output.value, is_pattern=output.kind != "json")
        hints += literals_in([tool.parameters for tool in layout.tools], is_pattern=False)
        return Closer(self._tokenizer, layout.free_text_exits, hints)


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
