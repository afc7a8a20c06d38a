"""A request's constraints as grammars for llguidance."""

import enum
import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from tokenloom.chat.layout import ReplyLayout
from tokenloom.chat.reply_grammar import ReplyGrammar
from tokenloom.errors import RequestError
from tokenloom.grammar.budget import Budget, TooIntricate
from tokenloom.grammar.gbnf import GbnfError, gbnf_to_lark, is_gbnf
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.notation import JSON
from tokenloom.grammar.pattern import to_rust_syntax
from tokenloom.grammar.schema import Schema, read_schema
from tokenloom.grammar.schema.values import Value
from tokenloom.grammar.value_rules import ValueRules
from tokenloom.options import OutputFormat, Tool
from tokenloom.text.tokenizer import Tokenizer

_STEPS_TO_WRITE = 1_000_000  # it bounds a grammar's text at 64 million characters
_LARGEST_TRIED_ALONE = 32_000
_ANY_INPUT = OutputFormat("regex", "(?s:.*)")
_TOKEN_BY_ID = re.compile(r"<\[(\d+)\]>")


class Rigour(enum.IntEnum):
    """How much is enforced of schemas that are not strict. Less is tried only if more cannot be compiled."""

    FULL = 0
    SIMPLIFIED = 1
    ANY_ARGUMENTS = 2


@dataclass(frozen=True)
class Translation:
    """It never changes, so requests may share one."""

    alternatives: tuple[tuple[str, str], ...]  # each one's grammar, and the field that it came from
    ignored: tuple[str, ...]  # the keywords that it does not enforce
    answer: Value | None  # the values of a JSON answer
    schemas: dict[str, Value]  # those of each tool's arguments

    @property
    def size(self) -> int:
        return sum(len(text) for text, _ in self.alternatives) + sum(map(len, self.ignored))


def translate(output: OutputFormat | None, layout: ReplyLayout, tokenizer: Tokenizer, rigour: Rigour) -> Translation:
    """Raises a RequestError that names the field at fault."""
    translator = _Translator(layout, tokenizer, rigour)
    alternatives = []
    param = "tools"
    try:
        if layout.calls is not None:
            alternatives.append((translator.calls(), param))
        if output is not None:
            param = output.param
            alternatives.insert(0, (translator.answer(output), param))
    except (TooIntricate, RecursionError):
        raise RequestError(f"{param} is too intricate to compile", param, "grammar_error") from None
    return Translation(tuple(alternatives), tuple(translator.ignored), translator.answer_values, translator.schemas)


class _Translator:
    def __init__(self, layout: ReplyLayout, tokenizer: Tokenizer, rigour: Rigour) -> None:
        self.ignored: list[str] = []
        self.answer_values: Value | None = None
        self.schemas: dict[str, Value] = {}
        self._layout = layout
        self._tokenizer = tokenizer
        self._rigour = rigour

    def answer(self, output: OutputFormat) -> str:
        body = self._source(output)
        lark = Lark(Budget(_STEPS_TO_WRITE))
        start = ReplyGrammar(lark, self._layout).around("@answer")
        return _listed(body) if start == "@answer" else _listed(lark.text(start), answer=body)

    def calls(self) -> str:
        layout = self._layout
        assert layout.calls is not None, "the caller has seen to it"
        lark = Lark(Budget(_STEPS_TO_WRITE))
        rules = {strict: layout.calls.arguments.rules(lark, any_order=not strict) for strict in (False, True)}
        arguments = {}
        inputs = {}
        for index, tool in enumerate(layout.tools):
            if tool.grammar is not None:
                inputs[f"input{index}"] = self._raw_input(tool.grammar)
                arguments[tool.name] = f"@input{index}"
            else:
                schema = self._arguments(tool)
                self.ignored += schema.ignored
                self.schemas[tool.name] = schema.root
                arguments[tool.name] = rules[tool.strict](schema.root)
        return _listed(lark.text(ReplyGrammar(lark, layout).with_calls(arguments)), **inputs)

    def _arguments(self, tool: Tool) -> Schema:
        """Agents bring schemas that they did not write, so a tool that is not strict never fails the request."""
        if tool.strict:
            return self._writable(tool)
        if self._rigour < Rigour.ANY_ARGUMENTS:
            try:
                return self._writable(tool)
            except RequestError:
                pass
        return Schema(read_schema({"type": "object"}, False, tool.param).root, (tool.param,))

    def _writable(self, tool: Tool) -> Schema:
        assert self._layout.calls is not None, "there are tools"
        simplified = not tool.strict and self._rigour > Rigour.FULL
        schema = read_schema(tool.parameters or {"properties": {}}, tool.strict, tool.param, True, simplified)
        for name in self._layout.calls.arguments.unwritable_names(schema.root):
            raise RequestError(f"{tool.param}: this model cannot write a parameter named {name[:80]!r}", tool.param)
        return schema

    def _raw_input(self, grammar: OutputFormat) -> str:
        """Among other tools, one whose grammar is broken takes any input."""
        if len(self._layout.tools) == 1:
            return self._source(grammar)
        try:
            source = self._source(grammar)
            may_be_slow = len(source) > _LARGEST_TRIED_ALONE or "%json" in source
            if may_be_slow or not LLMatcher.validate_grammar(_listed(source)):
                return source
        except RequestError:
            pass
        self.ignored.append(grammar.param)
        return self._source(_ANY_INPUT)

    def _source(self, output: OutputFormat) -> str:
        """One constraint in Lark."""
        lark = Lark(Budget(_STEPS_TO_WRITE))
        if output.kind == "json":
            simplified = not output.strict and self._rigour > Rigour.FULL
            schema = read_schema(output.value, output.strict, output.param, simplified=simplified)
            self.ignored += schema.ignored
            self.answer_values = schema.root
            return lark.text(ValueRules(lark, JSON, any_order=False).of(schema.root))
        if output.kind == "choice":
            return lark.text(lark.any_of(output.value))
        if output.kind == "regex":
            return _lark_in(LLMatcher.grammar_from_regex(to_rust_syntax(output.value)))
        if not is_gbnf(output.value):
            return str(output.value).removeprefix("\ufeff")
        try:
            return gbnf_to_lark(output.value, self._token_named, self._tokenizer.end_tokens)
        except GbnfError as error:
            raise RequestError(f"{output.param} cannot be read: {error}", output.param, "grammar_error") from None

    def _token_named(self, name: str) -> int | None:
        if by_id := _TOKEN_BY_ID.fullmatch(name):
            return int(by_id[1]) if int(by_id[1]) < self._tokenizer.vocabulary.size else None
        return self._tokenizer.id_of(name)


def _listed(main: str, **named: str) -> str:
    """A grammar, and those that it refers to by name."""
    others: list[dict[str, Any]] = [{"lark_grammar": source, "name": name} for name, source in named.items()]
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})


def _lark_in(listed: str) -> str:
    return str(json.loads(listed)["grammars"][0]["lark_grammar"])
