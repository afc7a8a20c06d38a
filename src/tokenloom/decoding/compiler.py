"""Compiles a request's constraints."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenloom import cancellation
from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding import isolation
from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.stack import with_stack_for
from tokenloom.decoding.translation import Rigour, Translation, translate
from tokenloom.errors import RequestError
from tokenloom.grammar.schema.values import Value
from tokenloom.options import OutputFormat
from tokenloom.text.tokenizer import Tokenizer

_KEPT_SOURCES = 64
_KEPT_CHARACTERS = 1 << 24
_CHARACTERS_FOR_A_REQUEST = 1 << 18  # in all of its choices' grammars: some tenths of a second to compile
_POLL_SECONDS = 0.05
# The defaults refuse some hundreds of tools. Time is bounded by other means: see isolation.py.
_LIMITS = LLParserLimits(**isolation.LIMITS)


@dataclass(frozen=True)
class Compiled:
    """Equal grammars at their start, each with a lexer of its own and its first mask computed."""

    grammars: list[Grammar]
    ignored: tuple[str, ...]  # the keywords that they do not enforce
    layout: ReplyLayout  # with its tools' schemas
    answer: Value | None  # the values of a JSON answer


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

    It keeps recent translations, which never change, and never a compiled grammar. The copies of one would share
    its lexer's states and limits, and so one request could fail, or pass, for what others had asked.
    """

    def __init__(self, tokenizer: Tokenizer, most_characters: int = 1 << 22, seconds: float = 60.0) -> None:
        self._tokenizer = tokenizer
        self._most_characters = most_characters
        self._seconds = seconds
        self._lock = threading.Lock()  # for the two tables below
        self._sources: OrderedDict[bytes, Translation] = OrderedDict()  # the longest unused first
        self._translating: weakref.WeakValueDictionary[bytes, threading.Semaphore] = weakref.WeakValueDictionary()

    def compile(self, output: OutputFormat | None, layout: ReplyLayout, wanted: int = 1) -> Compiled:
        """A grammar each for so many choices; or for fewer, at least one, if it is large."""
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

    def _compile(self, key: bytes, output: OutputFormat | None, layout: ReplyLayout, wanted: int) -> Compiled:
        grammars = []
        with self._turn_at(key):
            source = self._sources.get(key)
            if source is None:
                source, grammar = self._first_that_compiles(output, layout)
                grammars.append(grammar)
            self._keep(key, source)
        if not grammars:
            grammars.append(self._build(source))
        with suppress(cancellation.OutOfTime):  # the choices can share those that there are
            while len(grammars) < min(wanted, _CHARACTERS_FOR_A_REQUEST // source.size):
                grammars.append(self._build(source))
        layout = replace(layout, schemas=source.schemas)
        if layout.calls is not None:
            _ = layout.head_patterns  # made here, and not on the engine's thread
        return Compiled(grammars, source.ignored, layout, source.answer)

    def _first_that_compiles(self, output: OutputFormat | None, layout: ReplyLayout) -> tuple[Translation, Grammar]:
        may_relax = any(not tool.strict for tool in layout.tools) or (output is not None and not output.strict)
        # A schema inside a Lark grammar goes to llguidance unseen, and a short one can keep it busy for hours.
        given = [each for each in (output, *(tool.grammar for tool in layout.tools)) if each is not None]
        is_suspect = any(each.kind == "grammar" and "%json" in each.value for each in given)
        errors = []
        for rigour in Rigour if may_relax else [Rigour.FULL]:
            source = translate(output, layout, self._tokenizer, rigour)
            try:
                for text, param in source.alternatives:
                    if not isolation.survives_compiling(text, self._tokenizer, self._seconds, is_suspect):
                        raise RequestError(f"{param} is too intricate to compile", param, "grammar_error")
                return source, self._build(source)
            except RequestError as error:
                errors.append(error)
        raise errors[0]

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

    def _keep(self, key: bytes, source: Translation) -> None:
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

    def _build(self, source: Translation) -> Grammar:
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
