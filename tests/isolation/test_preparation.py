"""The work of preparing a request: it is linear, it has a budget, and it owes nothing to other requests."""

import contextlib
import json
import random
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

from support import models
from support.client import record, together
from support.grammars import Language, accepts
from support.work import growth, peak_bytes
from tokenloom import cancellation
from tokenloom.api.responses.reading import Toolbox, add_items
from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding import compiler as compiler_module
from tokenloom.decoding import translation
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.translation import Rigour
from tokenloom.errors import RequestError
from tokenloom.grammar.schema import read_schema
from tokenloom.options import Body, Options, OutputFormat
from tokenloom.options.json_text import parse_json
from tokenloom.serving.images import ImageProcessor
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.prompt_builder import PromptBuilder
from tokenloom.serving.settings import EngineSettings
from tokenloom.serving.validation import answer_caps

HELLO = {"role": "user", "content": "Hello"}
STRING = {"type": "string"}
WIDE = {"properties": {f"p{n}": STRING for n in range(20_000)}}
CHAIN = "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(9000))
LONG = "k" * 50_000


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


@pytest.mark.parametrize(("template", "role"), [("smollm2", "tool"), ("gemma3", "system"), ("gemma3", "user")])
def test_rendering_is_linear_in_messages(tokenizer, template, role):
    chat = models.chat_with(models.chat_template(template), tokenizer)
    message = {"role": role, "content": "x" * 1500}
    assert growth(lambda count: chat.render([HELLO, *[message] * count], Options()), 100) < 5


def test_reading_is_linear_in_the_calls_of_one_turn():
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    assert growth(lambda count: add_items([], Body({"input": [call] * count}).each("input"), Toolbox(), None), 500) < 5


@pytest.mark.parametrize(
    "branch",
    [
        lambda n: record(version={"const": "2.0"}, kind={"const": f"v{n}"}, text=STRING),
        lambda n: {"const": n, "title": f"Number {n}"},
    ],
    ids=["by a tag", "by value"],
)
def test_a_discriminated_one_of_is_linear(branch):
    assert growth(lambda count: read_schema({"oneOf": [branch(n) for n in range(count)]}, True, "schema"), 25) < 5


@pytest.mark.parametrize(
    "odd",
    [record(kind={"enum": ["new", "v7"]}), record(other=STRING) | {"additionalProperties": True}, {"type": "object"}],
    ids=["shares a tag", "has no tag", "is any object"],
)
def test_one_branch_that_overlaps_is_still_found_among_many(odd):
    branches = [record(kind={"const": f"v{n}"}) | {"additionalProperties": True} for n in range(20)]
    schema = {"oneOf": [*branches, odd]}
    text = json.dumps({"kind": "v7"} | ({"other": ""} if "other" in odd.get("properties", ()) else {}))
    assert text in Language({"anyOf": schema["oneOf"]}) and text not in Language(schema)


def test_a_schema_that_multiplies_itself_is_refused_after_a_bounded_walk(monkeypatch):
    steps = []
    monkeypatch.setattr(cancellation, "check", lambda: steps.append(1))
    choices = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    with pytest.raises(RequestError, match="too intricate"):
        read_schema({"type": "object", "allOf": choices}, True, "schema")
    assert len(steps) < 250_000


@pytest.mark.parametrize(
    "slow",
    [
        OutputFormat("json", WIDE),
        OutputFormat("grammar", f'root ::= r0\n{CHAIN}r9000 ::= "b"'),
        OutputFormat("grammar", "start: <|im_start|> | <[5000]> | j\nj: %json " + json.dumps(WIDE)),
        OutputFormat("grammar", 'start: %json {"type": "integer", "multipleOf": 123456789}'),
    ],
    ids=["in llguidance", "in GBNF", "with named tokens", "short but endless"],
)
def test_nothing_goes_on_compiling_after_the_time_limit(tokenizer, slow, monkeypatch):
    """The clock stands still until the worker starts and then jumps, so the machine's speed plays no part."""
    workers = []

    def start(*given, real=subprocess.Popen, **more):
        workers.append(real(*given, **more))
        return workers[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(cancellation, "time", SimpleNamespace(monotonic=lambda: 3600 * len(workers)))
    threads = set(threading.enumerate())
    with pytest.raises(RequestError, match="seconds to compile"):
        GrammarCompiler(tokenizer).compile(slow, ReplyLayout())
    assert [worker.returncode for worker in workers] == [-signal.SIGKILL]
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a", "$defs": {"a": STRING}, LONG: [{}] * 4000},
        {"properties": {LONG: {"properties": {f"p{n}": {"format": "x"} for n in range(2000)}}}},
        {
            "$defs": {"big": {"const": LONG * 2}},
            "anyOf": [
                {"oneOf": [{"$ref": "#/$defs/big"}], "discriminator": {"propertyName": f"t{n}"}} for n in range(999)
            ],
        },
    ],
    ids=["in paths", "in ignored keywords", "in definitions"],
)
def test_a_long_text_is_not_multiplied(tokenizer, schema):
    def translate():
        with contextlib.suppress(RequestError):
            translation.translate(OutputFormat("json", schema, False), ReplyLayout(), tokenizer, Rigour.FULL)

    assert peak_bytes(translate) < 30_000_000


def test_a_large_grammar_that_is_quick_still_works(compiler, tokenizer):
    words = [f"word{n}" for n in range(4000)]
    source = "root ::= " + " | ".join(f'"{word}"' for word in words)
    (grammar,) = compiler.compile(OutputFormat("grammar", source), ReplyLayout()).grammars
    assert accepts(grammar, tokenizer, "word3999") and not accepts(grammar, tokenizer, "word4000")
    with pytest.raises(RequestError, match="cannot be read"):
        compiler.compile(OutputFormat("grammar", source + " ("), ReplyLayout())


def test_equal_schemas_that_arrive_together_are_translated_once(compiler, monkeypatch):
    calls = []
    monkeypatch.setattr(compiler_module, "translate", lambda *given: calls.append(1) or translation.translate(*given))
    shape = OutputFormat("json", record(**{f"p{n}": STRING for n in range(300)}))
    together(*[lambda: compiler.compile(shape, ReplyLayout())] * 8)
    assert len(calls) == 1


def test_a_grammar_owes_nothing_to_earlier_requests(tokenizer, monkeypatch):
    """With so few lexer states allowed, each walk fits alone and no two fit together."""
    limits = compiler_module.LLParserLimits(max_lexer_states=1500, verbose_errors=False)
    monkeypatch.setattr(compiler_module, "_LIMITS", limits)
    compiler = GrammarCompiler(tokenizer)
    for seed in range(12):
        (grammar,) = compiler.compile(OutputFormat("regex", r"[ab]*a[ab]{30}\."), ReplyLayout()).grammars
        text = bytes(random.Random(seed).choices(b"ab", k=600))
        grammar.advance(tokenizer.vocabulary.spell(text))
        assert grammar.mask().any()


@pytest.mark.parametrize("make", [RawPrompt, lambda text: Conversation([{"role": "user", "content": text}])])
def test_an_overlong_prompt_is_tokenized_only_as_far_as_the_context(tokenizer, make, monkeypatch):
    read = []
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, real=tokenizer.encode, **more: read.append(len(text)) or real(text, **more)
    )
    images = ImageProcessor(None, "", None, tokenizer, EngineSettings(model="small"), 30_000)
    builder = PromptBuilder(tokenizer, models.chat_with(models.chat_template("smollm2"), tokenizer), images, 30_000, 10)
    with pytest.raises(RequestError, match="at least"):
        builder.build(make("The quick brown fox. " * 100_000), Options())
    assert 100_000 < sum(read) < 200_000


def test_a_prediction_is_tokenized_only_as_far_as_the_context(tokenizer):
    text = "word " * 10**6
    assert peak_bytes(lambda: tokenizer.encode_start(text, 100)) < 10**6


def test_a_body_of_too_many_values_is_not_parsed():
    body = b"[" + b"[]," * 10**6 + b"[]]"

    def refused():
        with pytest.raises(ValueError, match="more than 2000000 values"):
            parse_json(body)

    assert peak_bytes(refused) < 10**6


@pytest.mark.parametrize(
    ("fields", "cap"),
    [
        ({}, 99_900),
        ({"logprobs": 0}, 99_900),
        ({"logprobs": 99}, 20_000),
        ({"logprobs": 99, "max_tokens": 10**9, "n": 2}, 10_000),
        ({"logprobs": 99, "prompt_logprobs": 99}, 19_900),
        ({"logprobs": 99, "max_tokens": 20_001}, None),
        ({"logprobs": 99, "n": 20}, None),
        ({"prompt_logprobs": 99, "n": 201, "max_tokens": 1}, None),
    ],
    ids=str,
)
def test_logprobs_are_limited_in_all(fields, cap):
    def caps():
        return answer_caps(Options(**fields), [100], 100_000, EngineSettings(model="m"))

    if cap is None:
        with pytest.raises(RequestError, match="the limit is 2000000"):
            caps()
    else:
        assert caps() == [cap]
