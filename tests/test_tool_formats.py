"""Each format against a real template: what the template writes, the grammar accepts and the parser reads back."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from support.client import record
from support.grammars import accepts, text_of, wander
from tokenloom.decoding.closing import Closer
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.guide import Constraints, Guide
from tokenloom.events import CallPiece, Reasoning, Text
from tokenloom.options import Options, OutputFormat, Tool
from tokenloom.text.messages import tool_call
from tokenloom.text.parser import ReplyLayout, ReplyParser
from tokenloom.text.reasoning import STYLES
from tokenloom.text.tool_formats import FORMATS
from tokenloom.text.tool_formats.qwen3_coder import AFTER_VALUE

TEMPLATES = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_coder": "qwen3_coder",
    "qwen3_5_nothink": "qwen3_coder",
    "llama3_1": "llama3_json",
    "llama3_2": "llama3_json",
    "mistral_medium_3_5": "mistral",
    "smollm2": "fallback",
    "gemma3": "fallback",
}
WRITE = record(
    text={"type": "string"},
    count={"type": "integer", "maximum": 9},
    loud={"type": "boolean"},
    where={"$ref": "#/$defs/place"},
    tags={"type": "array", "items": {"type": "string"}},
    mode={"enum": ["a", "b"]},
    note={"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
) | {"$defs": {"place": record(x={"type": "number"})}}
ARGUMENTS = {
    "text": 'a "b"}\n\\ é 12 </tool_call>',
    "count": 3,
    "loud": True,
    "where": {"x": 1.5},
    "tags": ["]"],
    "mode": "b",
    "note": None,
}
TOOLS = (Tool("write", "Writes.", WRITE), Tool("write.all", "Pings.", None))
CALLS = [("write", ARGUMENTS), ("write.all", {})]


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


def parse(layout, text, size):
    parser = ReplyParser(0, layout)
    pieces = [piece for at in range(0, len(text), size) for piece in parser.push(text[at : at + size])]
    pieces += parser.push("", last=True)
    names = [piece.name for piece in pieces if isinstance(piece, CallPiece) and piece.name]
    arguments = [
        "".join(p.arguments for p in pieces if isinstance(p, CallPiece) and p.index == i) for i in range(len(names))
    ]
    said = ["".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Reasoning, Text)]
    return *said, list(zip(names, arguments, strict=True))


def calls_in(layout, text, size=1):
    return [(name, json.loads(arguments)) for name, arguments in parse(layout, text, size)[2]]


def written(shape, calls):
    return shape.write([{"name": name, "arguments": arguments} for name, arguments in calls])


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_the_template_writes_is_accepted_and_read_back(template, tokenizer, compiler):
    chat = models.chat_with(models.chat_template(template), tokenizer)
    shape = chat.tool_format
    assert shape.name == TEMPLATES[template]
    calls = CALLS if shape.separator else CALLS[:1]
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [tool_call(f"c{i}", *call) for i, call in enumerate(calls)],
    }
    messages = [
        {"role": "user", "content": "QUESTION"},
        turn,
        *({"role": "tool", "content": "RESULT", "tool_call_id": c["id"]} for c in turn["tool_calls"]),
    ]
    text = chat.render(messages, Options(tools=TOOLS)).text.split("RESULT")[0].split("QUESTION")[1]
    ending = shape.write_arguments(calls[-1][1]) + shape.after_arguments + shape.closing
    text = text[text.index(shape.before_name if shape.bare else shape.trigger) : text.rindex(ending) + len(ending)]
    for prose in (True, False):
        layout = ReplyLayout(None, shape, TOOLS, prose)
        assert accepts(compiler.compile(None, layout)[0], tokenizer, text)
        assert all(calls_in(layout, text, size) == calls for size in (1, 3, 10**6))


every_format = pytest.mark.parametrize("shape", FORMATS.values(), ids=FORMATS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral_list", '[TOOL_CALLS] [{"name": "write.all", "arguments": {}, "id": "abcdefghi"}]'),
        ("mistral", "[TOOL_CALLS]write.all[CALL_ID]abcdefghi[ARGS]{}"),
        ("llama3_json", '<|python_tag|>{"name": "write.all", "parameters": {}}'),
    ],
)
def test_variants_that_models_write(name, text, tokenizer, compiler):
    layout = ReplyLayout(None, FORMATS[name], TOOLS)
    assert accepts(compiler.compile(None, layout)[0], tokenizer, text) and calls_in(layout, text) == CALLS[1:]


@every_format
def test_under_auto_a_call_that_begins_is_held_to_its_schema(shape, tokenizer, compiler):
    grammar, _ = compiler.compile(None, ReplyLayout(None, shape, TOOLS))
    assert accepts(grammar, tokenizer, "No tool < is { needed.")
    assert not accepts(grammar, tokenizer, written(shape, [("write", ARGUMENTS | {"count": 10})]))
    assert not accepts(grammar, tokenizer, written(shape, [("write", {"text": "a"})]))


@every_format
def test_only_a_tool_that_is_not_strict_takes_any_order(shape, tokenizer, compiler):
    backwards = written(shape, [("write", dict(reversed(ARGUMENTS.items())))])
    for strict in (False, True):
        grammar, _ = compiler.compile(
            None, ReplyLayout(None, shape, (Tool("write", None, WRITE, strict),), prose=False)
        )
        assert accepts(grammar, tokenizer, written(shape, CALLS[:1]))
        assert accepts(grammar, tokenizer, backwards) != strict
        assert not accepts(grammar, tokenizer, "Sure. " + written(shape, CALLS[:1]))


@every_format
def test_with_a_schema_the_answer_is_a_call_or_fits_it(shape, tokenizer, compiler):
    layout = ReplyLayout(None, shape, TOOLS, prose=False)
    grammar, _ = compiler.compile(OutputFormat("json", record(name={"type": "string"})), layout)
    answer = json.dumps({"name": f"write {shape.trigger}"})
    assert [accepts(grammar, tokenizer, text) for text in (answer, written(shape, CALLS[1:]), "Hello")] == [
        True,
        True,
        False,
    ]
    assert parse(layout, answer, 1) == ("", answer, [])


@every_format
def test_any_path_through_the_grammar_parses_to_valid_calls(shape, tokenizer, compiler):
    layout = ReplyLayout(None, shape, TOOLS[:1], prose=False)
    grammar, closer = compiler.compile(None, layout)[0], Closer(tokenizer, [AFTER_VALUE])
    for seed in range(6):
        guide = Guide(Constraints(grammar, None, None, closer, closer.first(grammar, 220)), tokenizer, 220)
        calls = calls_in(layout, text_of(wander(guide, tokenizer, seed), tokenizer), 5)
        assert calls and all(jsonschema.Draft202012Validator(WRITE).is_valid(arguments) for _, arguments in calls)


def test_reasoning_then_prose_then_a_call(tokenizer, compiler):
    layout = ReplyLayout(STYLES["think"], FORMATS["hermes"], TOOLS)
    text = "<think>\nUse <tool_call>?\n</think>\n\nOne moment.\n" + written(FORMATS["hermes"], CALLS[1:])
    assert accepts(compiler.compile(None, layout)[0], tokenizer, text)
    assert parse(layout, text, 2) == ("Use <tool_call>?", "One moment.", [("write.all", "{}")])


@every_format
@settings(max_examples=40)
@given(cut=st.integers(0, 400), size=st.integers(1, 9))
def test_a_call_cut_anywhere_gives_a_prefix_of_its_arguments(shape, cut, size):
    layout, text = ReplyLayout(None, shape, TOOLS, prose=False, must_call=True), written(shape, CALLS[:1])
    _, said, calls = parse(layout, text[:cut], size)
    assert said == ""
    assert all(parse(layout, text, 1)[2][0][1].startswith(arguments) for _, arguments in calls)
