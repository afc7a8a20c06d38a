"""Every family's format: what its grammar accepts, the parser reads back as valid calls."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from support.client import record
from support.grammars import Language
from support.random_schemas import random_schema
from support.replies import calls_in, parse
from tokenloom.chat.families import FAMILIES, THINKING
from tokenloom.chat.layout import ReplyLayout, ReplyStart
from tokenloom.chat.parser import ReplyParser
from tokenloom.errors import RequestError
from tokenloom.options import OutputFormat, Tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WRITE = record(
    text=STRING,
    digits=STRING,
    count=INTEGER | {"maximum": 9},
    loud={"type": "boolean"},
    where={"$ref": "#/$defs/place"},
    tags={"type": "array", "items": STRING},
    mode={"enum": ["a", "b"]},
    note={"anyOf": [STRING | {"maxLength": 4}, {"type": "null"}]},
    free={},
) | {"$defs": {"place": record(x={"type": "number"}, y=INTEGER | {"multipleOf": 3})}}
ARGUMENTS = {
    "text": "a \"b\" 'c'}\n\\ é </tool_call> ",
    "digits": "12",
    "count": 3,
    "loud": True,
    "where": {"x": 1.5, "y": -6},
    "tags": ["]", ""],
    "mode": "b",
    "note": None,
    "free": {"k": [1, "x"]},
}
TOOLS = (Tool("write", "Writes.", WRITE), Tool("write.all", "Pings.", None))
CALLS = [("write", ARGUMENTS), ("write.all", {})]
ONE_OF_EACH_SYNTAX = ["hermes", "gemma4", "lfm2", "qwen3_coder", "glm47", "deepseek_v4", "kimi_k3", "minimax_m3"]

every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def layout_of(family, tools=TOOLS, **more):
    return ReplyLayout(ReplyStart(family.thinking, family.envelopes), family.calls, tools, **more)


def written(family, calls, prose=""):
    text = family.calls.write([{"name": name, "arguments": arguments} for name, arguments in calls])
    envelope = next((each for each in reversed(family.envelopes) if each.before_calls is not None), None)
    if envelope is not None and (prose or family.name == "kimi_k3"):
        return envelope.opening + prose + envelope.closing + envelope.before_calls + text
    return prose + (family.calls.trigger if prose and family.calls.bare else "") + text


def answered(family, text):
    return next((each.opening for each in family.envelopes if not each.is_optional), "") + text


@every_family
def test_calls_are_accepted_and_read_back_with_their_types(family):
    calls = CALLS if family.calls.separator is not None else CALLS[:1]
    for prose in (True, False):
        language = Language(layout=layout_of(family, prose=prose))
        assert written(family, calls) in language
        assert all(calls_in(language.layout, written(family, calls), size) == calls for size in (1, 3, 10**6))


@every_family
def test_thinking_then_prose_then_a_call(family):
    family = replace(family, thinking=family.thinking or THINKING["think"])
    text = family.thinking.opening + "Use <tool_call>?" + family.thinking.ending + written(family, CALLS[1:], "Wait.")
    language = Language(layout=layout_of(family))
    assert text in language
    assert parse(language.layout, text, 2) == ("Use <tool_call>?", "Wait.", [("write.all", "{}")])


@every_family
def test_under_auto_a_call_that_begins_is_held_to_its_schema(family):
    language = Language(layout=layout_of(family))
    assert answered(family, "No tool < is { needed.") in language
    assert parse(language.layout, answered(family, "No < tool.")) == ("", "No < tool.", [])
    for arguments in (ARGUMENTS | {"count": 10}, ARGUMENTS | {"where": {"x": 1, "y": 1}}, {"text": "a"}):
        assert written(family, [("write", arguments)]) not in language


@every_family
def test_one_call_only_and_no_prose_when_so_asked(family):
    language = Language(layout=layout_of(family, prose=False, many_calls=False, must_call=True))
    assert written(family, CALLS[1:]) in language
    assert not any(text in language for text in (written(family, CALLS), written(family, CALLS[1:], "Sure."), ""))


@every_family
def test_a_tool_that_is_not_strict_takes_any_order_at_any_depth(family):
    backwards = [dict(reversed(ARGUMENTS.items())), ARGUMENTS | {"where": {"y": 3, "x": 0}}]
    for strict in (False, True):
        language = Language(layout=layout_of(family, (Tool("write", None, WRITE, strict),), prose=False))
        takes_any_order = not strict or family.name == "gemma4"
        assert [written(family, [("write", each)]) in language for each in backwards] == [takes_any_order] * 2


@every_family
def test_with_a_schema_the_answer_is_a_call_or_fits_it(family):
    language = Language(record(name=STRING), layout=layout_of(family, prose=False))
    answer = json.dumps({"name": f"write {family.calls.trigger}"}, ensure_ascii=False)
    texts = (answered(family, answer), written(family, CALLS[1:]), answered(family, "Hello"))
    assert [text in language for text in texts] == [True, True, False]
    assert parse(language.layout, texts[0]) == ("", answer, [])


@every_family
def test_any_path_closes_in_time_and_parses_to_valid_calls(family):
    language = Language(layout=layout_of(family, TOOLS[:1], prose=False, must_call=True))
    for seed, spare in enumerate([0, 40, 400]):
        calls = calls_in(language.layout, language.closed_sample(seed, spare), 5)
        assert calls and all(jsonschema.Draft202012Validator(WRITE).is_valid(arguments) for _, arguments in calls)


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_arguments_are_valid_for_any_schema(name):
    num_checked = 0
    for seed in range(25):
        rng = random.Random(seed)
        schema = record(p=random_schema(rng, 2), q=random_schema(rng, 1))
        try:
            language = Language(layout=layout_of(FAMILIES[name], (Tool("f", None, schema, True),), prose=False))
        except RequestError:
            continue
        for walk in range(2):
            text = language.closed_sample(walk, 60)
            (_, arguments), *_ = calls_in(language.layout, text)
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (schema, text, arguments)
        num_checked += 1
    assert num_checked > 15


@every_family
def test_a_call_cut_anywhere_gives_a_prefix_of_its_arguments(family):
    layout = Language(layout=layout_of(family, prose=False, must_call=True)).layout
    text = written(family, CALLS[:1])
    whole = parse(layout, text)[2][0][1]
    for cut in range(len(text)):
        _, said, calls = parse(layout, text[:cut], 7)
        assert said == "" and all(whole.startswith(arguments) for _, arguments in calls), text[:cut]


@every_family
@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}])
def test_a_long_string_streams(family, schema):
    layout = Language(layout=layout_of(family, (Tool("f", None, record(text=schema)),))).layout
    text = written(family, [("f", {"text": "Some words. " * 9 + "END"})])
    assert (
        "".join(piece.arguments for piece in ReplyParser(0, layout).push(text[: text.index("END")])).count("words") == 9
    )


@every_family
@pytest.mark.parametrize("grammar", [None, OutputFormat("regex", '[a-z"\n]+é')])
def test_a_custom_tools_input_is_plain_text(family, grammar):
    tool = Tool("run", None, record(input=STRING), True, is_custom=True, grammar=grammar)
    language = Language(layout=layout_of(family, (tool,), prose=False))
    text = written(family, [("run", {"input": "RAW" if grammar else 'a"\nbé'})]).replace("RAW", 'a"\nbé')
    assert text in language and parse(language.layout, text)[2] == [("run", 'a"\nbé')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": [true]}}\n</tool_call>\n'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n[True]\n</parameter>\n</function>\n</tool_call>\n"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": [true]}, "id": "abcdefghi"}]'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": [true]}'),
        ("llama3_json", '<|python_tag|>{"name": "f", "parameters": {"a": [true]}}'),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\n  "a":[true]\n}'),
        ("lfm2", "<|tool_call_start|>[f(a=[true])]<|tool_call_end|>"),
    ],
)
def test_variants_that_models_write(name, text):
    language = Language(
        layout=layout_of(FAMILIES[name], (Tool("f", None, record(a={"items": {"type": "boolean"}, "type": "array"})),))
    )
    assert text in language and calls_in(language.layout, text) == [("f", {"a": [True]})]


def test_a_call_may_pass_over_a_thought_that_the_prompt_opened():
    family = FAMILIES["hermes"]
    thinking = replace(THINKING["think"], opened=True, skipped_by=family.calls.trigger)
    language = Language(layout=layout_of(replace(family, thinking=thinking)))
    text = "\n" + written(family, CALLS[1:])
    assert text in language and parse(language.layout, text) == ("", "", [("write.all", "{}")])


@pytest.mark.parametrize(
    "text",
    [
        "<think>Hm.</think>Yes.",
        "\n<think>\nHm.\n</think>\n\nYes.",
        "<think>Hm.</think>\n<think>\n\nYes.",
        "<think>Hm.</think>\n</think>\nYes.",
    ],
)
@pytest.mark.parametrize("opened", [False, True])
def test_thinking_is_kept_apart_however_it_is_marked(text, opened):
    assert parse(ReplyLayout(ReplyStart(replace(THINKING["think"], opened=opened))), text) == ("Hm.", "Yes.", [])


def test_kimi_gets_its_own_id_back():
    layout = Language(layout=layout_of(FAMILIES["kimi_k2"])).layout
    text = written(FAMILIES["kimi_k2"], CALLS[1:]).replace(":0", ":7")
    assert ReplyParser(0, layout).push(text)[0].id == "functions.write.all:7"


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string"},
        record(a={"type": "array", "enum": ["x"]}),
        record(a=STRING | {"enum": None, "maxLength": -1}),
        record(**{'=">\n</arg_key><arg_value>" string="true">" type="string"<|sep|>': STRING}) | {"not": 3},
    ],
)
def test_an_odd_tool_that_is_not_strict_is_named_and_can_still_be_called(name, odd):
    language = Language(layout=layout_of(FAMILIES[name], (*TOOLS, Tool("odd", None, odd, param="it"))))
    assert language.ignored and all(each.startswith("it") for each in language.ignored)
    assert written(FAMILIES[name], CALLS[:1]) in language
