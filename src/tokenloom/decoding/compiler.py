"""Compiles a request's constraints."""

import hashlib
import json
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from tokenloom import cancellation
from tokenloom.decoding import isolation
from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.schema import rewrite
from tokenloom.decoding.stack import with_stack_for
from tokenloom.decoding.tool_grammar import ANY_TEXT, RAW_INPUT, ToolGrammar, literal
from tokenloom.errors import RequestError
from tokenloom.options import OutputFormat
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.reasoning import MOST_NEWLINES_AFTER, Thinking
from tokenloom.text.tokenizer import Tokenizer

_KEPT_SOURCES = 64
_KEPT_CHARACTERS = 1 << 24
_CHARACTERS_FOR_A_REQUEST = 1 << 18  # in all of its choices' grammars: some tenths of a second to compile
_POLL_SECONDS = 0.05
_LIMITS = LLParserLimits(verbose_errors=False)


@dataclass(frozen=True)
class _Source:
    """A request's constraints, translated for llguidance."""

    alternatives: tuple[tuple[str, str], ...]  # each one's grammar, and the field that it came from
    ignored: tuple[str, ...]  # the keywords that it does not enforce

    @property
    def size(self) -> int:
        return sum(len(text) for text, _ in self.alternatives) + sum(map(len, self.ignored))


class _Tokens:
    """Our vocabulary as llguidance takes it. Left to itself, it would treat markup such as <think> as no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = tokenizer.end_tokens[0]
        self.bos_token_id = None
        self.special_token_ids = sorted({*vocabulary.control, *tokenizer.end_tokens})
        self.tokens = list(vocabulary.data)

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_bytes(text)


class GrammarCompiler:
    """Any thread may call it.

    It keeps recent translations, which are plain text, and never a compiled grammar. The copies of one would share
    its lexer's states and limits, and so one request could fail, or pass, for what others had asked.
    """

    def __init__(self, tokenizer: Tokenizer, most_characters: int = 1 << 22, seconds: float = 60.0) -> None:
        self._tokenizer = tokenizer
        self._most_characters = most_characters
        self._seconds = seconds
        self._lock = threading.Lock()  # for the two tables below
        self._sources: OrderedDict[bytes, _Source] = OrderedDict()  # the longest unused first
        self._translating: weakref.WeakValueDictionary[bytes, threading.Semaphore] = weakref.WeakValueDictionary()

    def compile(self, output: OutputFormat | None, layout: ReplyLayout) -> tuple[Grammar, list[str]]:
        """A new grammar at its start, with its first mask computed, and the keywords that it does not enforce."""
        (grammar,), ignored = self.compile_several(output, layout, 1)
        return grammar, ignored

    def compile_several(
        self, output: OutputFormat | None, layout: ReplyLayout, wanted: int
    ) -> tuple[list[Grammar], list[str]]:
        """The same, with a lexer each for so many choices; or for fewer, at least one, if the grammar is large."""
        description = repr((output, layout))
        param = output.param if output else "tools"
        if len(description) > self._most_characters:
            raise RequestError(f"{param} is larger than the limit of {self._most_characters} characters", param)
        key = hashlib.sha256(description.encode()).digest()
        try:
            with cancellation.time_limit(self._seconds):
                return with_stack_for(len(description), lambda: self._compile(key, output, layout, wanted))
        except cancellation.OutOfTime:
            raise RequestError(f"{param} took longer than {self._seconds} seconds to compile", param) from None

    def _compile(
        self, key: bytes, output: OutputFormat | None, layout: ReplyLayout, wanted: int
    ) -> tuple[list[Grammar], list[str]]:
        grammars = []
        with self._turn_at(key):
            source = self._sources.get(key)
            if source is None:
                try:
                    source = self._translate(output, layout, probe=False)
                    grammars.append(self._build(source))
                except RequestError:  # again, to name the keyword at fault or to go without it
                    source = self._translate(output, layout, probe=True)
                    grammars.append(self._build(source))
            self._keep(key, source)
        if not grammars:
            grammars.append(self._build(source))
        with suppress(cancellation.OutOfTime):  # the choices can share those that there are
            while len(grammars) < min(wanted, _CHARACTERS_FOR_A_REQUEST // source.size):
                grammars.append(self._build(source))
        return grammars, list(source.ignored)

    @contextmanager
    def _turn_at(self, key: bytes) -> Iterator[None]:
        """Of equal requests that arrive together, one translates while the others wait for its result."""
        with self._lock:
            turn = self._translating.setdefault(key, threading.Semaphore())
        while not turn.acquire(timeout=_POLL_SECONDS):
            cancellation.check()
        try:
            yield
        finally:
            turn.release()

    def _keep(self, key: bytes, source: _Source) -> None:
        with self._lock:
            self._sources[key] = source
            self._sources.move_to_end(key)
            size = sum(kept.size for kept in self._sources.values())
            while len(self._sources) > _KEPT_SOURCES or (size > _KEPT_CHARACTERS and len(self._sources) > 1):
                size -= self._sources.popitem(last=False)[1].size

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        if not self._tokenizer.end_tokens:
            raise RequestError("this model has no end token, so its answers cannot be constrained")
        return LLTokenizer(TokenizerWrapper(_Tokens(self._tokenizer)), eos_token=list(self._tokenizer.end_tokens))

    def _translate(self, output: OutputFormat | None, layout: ReplyLayout, probe: bool) -> _Source:
        bodies: list[tuple[dict[str, Any], str]] = []
        ignored: list[str] = []
        if output is not None:
            bodies.append((self._body(output, probe, ignored), output.param))
        if layout.tool_format is not None:
            tools = ToolGrammar(layout, layout.tool_format, probe)
            bodies.append(({"lark_grammar": tools.lark}, "tools"))
            ignored += tools.ignored
        inputs = [
            {**self._body(tool.grammar, probe, ignored), "name": f"{RAW_INPUT}{index}"}
            for index, tool in enumerate(layout.tools)
            if tool.grammar
        ]
        alternatives = []
        for body, param in bodies:
            text = json.dumps({"grammars": _after(layout.thinking, body) + inputs})
            if not isolation.survives_compiling(text, self._tokenizer, self._seconds):
                raise RequestError(f"{param} is too intricate to compile", param, "grammar_error")
            alternatives.append((text, param))
        return _Source(tuple(alternatives), tuple(ignored))

    def _build(self, source: _Source) -> Grammar:
        words = -(-self._tokenizer.vocabulary.size // 32)
        matchers = []
        for text, param in source.alternatives:
            cancellation.check()
            matcher = LLMatcher(self._vocabulary, text, log_level=0, limits=_LIMITS)
            Grammar([matcher], words, param).mask()  # alone, so that an error names its own field
            matchers.append(matcher)
        grammar = Grammar(matchers, words, " with ".join(param for _, param in source.alternatives))
        grammar.mask()
        return grammar

    def _body(self, output: OutputFormat, probe: bool, ignored: list[str]) -> dict[str, Any]:
        """One constraint as a grammar of llguidance's. The keywords that it does not enforce are added to `ignored`."""
        if output.kind == "json":
            schema = rewrite(output.value, output.strict, output.param, probe)
            ignored += schema.ignored
            return {"json_schema": json.loads(schema.standalone(schema.root))}
        if output.kind == "choice":
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {_any_of(output.value)}"}
        try:
            if output.kind == "grammar":
                return {"lark_grammar": isolation.convert_grammar(output.value, self._seconds)}
            text = grammar_from("regex", output.value)
        except (ValueError, RecursionError) as error:
            message = f"{output.param} cannot be read: {str(error)[:400]}"
            raise RequestError(message, output.param, "grammar_error") from None
        return dict(json.loads(text)["grammars"][0]) if text.startswith("{") else {"lark_grammar": text}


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
