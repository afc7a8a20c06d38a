"""Compiles a request's constraints, and keeps the latest for the next request. Any thread may call it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.schema import rewrite
from tokenloom.decoding.stack import with_stack_for
from tokenloom.decoding.tool_grammar import ANY_TEXT, RAW_INPUT, ToolGrammar, literal
from tokenloom.errors import RequestError
from tokenloom.options import OutputFormat
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.reasoning import MOST_NEWLINES_AFTER, Thinking
from tokenloom.text.tokenizer import Tokenizer

_KEPT = 64
_MOST_USES = 256  # copies share a lexer that grows as it is used, so it is rebuilt well before its limit
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass
class Compiled:
    grammar: Grammar
    ignored: list[str]
    uses: int = 0


class _Tokens:
    """Our vocabulary as llguidance takes it. Left to itself, it would treat markup such as <think> as no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = tokenizer.end_tokens[0]
        self.bos_token_id = None
        self.special_token_ids = sorted({*vocabulary.control, *tokenizer.end_tokens})
        self.tokens = vocabulary.data

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_bytes(text)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, most_characters: int = 1 << 22, seconds: float = 60.0) -> None:
        self._tokenizer = tokenizer
        self._most_characters = most_characters
        self._seconds = seconds
        self._lock = threading.Lock()
        self._cache: OrderedDict[str, Compiled] = OrderedDict()

    def compile(self, output: OutputFormat | None, layout: ReplyLayout) -> tuple[Grammar, list[str]]:
        """A grammar at its start, with its first mask computed, and the keywords that it does not enforce."""
        key = repr((output, layout))
        param = output.param if output else "tools"
        if len(key) > self._most_characters:
            raise RequestError(f"{param} is larger than the limit of {self._most_characters} characters", param)
        with self._lock:
            compiled = self._cache.pop(key, None)
        if compiled is None or compiled.uses >= _MOST_USES:
            try:
                compiled = with_stack_for(len(key), self._seconds, lambda: self._build_or_explain(key, output, layout))
            except TimeoutError:
                raise RequestError(f"{param} took longer than {self._seconds} seconds to compile", param) from None
        with self._lock:
            compiled.uses += 1
            self._cache[key] = compiled
            while len(self._cache) > _KEPT:
                self._cache.popitem(last=False)
            return compiled.grammar.copy(), compiled.ignored

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        if not self._tokenizer.end_tokens:
            raise RequestError("this model has no end token, so its answers cannot be constrained")
        return LLTokenizer(TokenizerWrapper(_Tokens(self._tokenizer)), eos_token=list(self._tokenizer.end_tokens))

    def _build_or_explain(self, key: str, output: OutputFormat | None, layout: ReplyLayout) -> Compiled:
        try:
            return self._build(key, output, layout, probe=False)
        except RequestError:  # again, to name the keyword at fault or to go without it
            return self._build(key, output, layout, probe=True)

    def _build(self, key: str, output: OutputFormat | None, layout: ReplyLayout, probe: bool) -> Compiled:
        bodies: list[tuple[dict[str, Any], str]] = []
        ignored: list[str] = []
        if output is not None:
            bodies.append((_body(output, probe, ignored), output.param))
        if layout.tool_format is not None:
            tools = ToolGrammar(layout, layout.tool_format, probe)
            bodies.append(({"lark_grammar": tools.lark}, "tools"))
            ignored += tools.ignored
        inputs = [
            {**_body(tool.grammar, probe, ignored), "name": f"{RAW_INPUT}{index}"}
            for index, tool in enumerate(layout.tools)
            if tool.grammar
        ]
        matchers, words = [], -(-self._tokenizer.vocabulary.size // 32)
        for body, param in bodies:
            matchers.append(
                LLMatcher(
                    self._vocabulary,
                    json.dumps({"grammars": _after(layout.thinking, body) + inputs}),
                    log_level=0,
                    limits=_LIMITS,
                )
            )
            Grammar(matchers[-1:], words, param).mask()
        grammar = Grammar(matchers, words, " with ".join(param for _, param in bodies), lambda: self._forget(key))
        grammar.mask()
        return Compiled(grammar, ignored)

    def _forget(self, key: str) -> None:
        self._cache.pop(key, None)


def _body(output: OutputFormat, probe: bool, ignored: list[str]) -> dict[str, Any]:
    if output.kind == "json":
        schema = rewrite(output.value, output.strict, output.param, probe)
        ignored += schema.ignored
        return {"json_schema": json.loads(schema.standalone(schema.root))}
    if output.kind == "choice":
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {_any_of(output.value)}"}
    try:
        text = grammar_from(output.kind, output.value)
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"{output.param} cannot be read: {str(error)[:400]}", output.param, "grammar_error"
        ) from None
    is_wrapped = output.kind == "regex" and text.startswith("{")
    return dict(json.loads(text)["grammars"][0]) if is_wrapped else {"lark_grammar": text}


def _any_of(texts: Sequence[str]) -> str:
    return " | ".join(literal(text) or '""' for text in texts)


def _after(thinking: Thinking | None, body: dict[str, Any]) -> list[dict[str, Any]]:
    if thinking is None:
        return [body]
    thought = f"thought /\\n{{1,{MOST_NEWLINES_AFTER}}}/?"
    rules = [
        f"start: {thought if thinking.opened else f'(opening {thought})?'} @answer",
        f"opening[lazy]: {literal(thinking.opening)}",
        f"thought[lazy]: {ANY_TEXT} {literal(thinking.closing)}",
    ]
    return [{"lark_grammar": "\n".join(rules)}, {**body, "name": "answer"}]
