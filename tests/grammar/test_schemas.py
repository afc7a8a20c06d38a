"""Schemas: what is accepted, what is refused, and that nothing invalid gets through."""

import json
import random

import jsonschema
import pytest

from support.client import record
from support.gardens import Garden
from support.grammars import BYTES, Language
from support.random_schemas import random_schema
from support.slow import slow_except
from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.errors import RequestError
from tokenloom.options import OutputFormat

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}

# A schema, values that it has to accept, and values that it must not.
CASES = [
    ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
    ({"type": "string", "nullable": True}, ["a", None], [1]),
    ({"oneOf": [INTEGER, STRING]}, [1, "a"], [None]),
    ({"oneOf": [INTEGER | {"maximum": 0}, INTEGER | {"exclusiveMinimum": 0}]}, [0, 1], [0.5]),
    (
        {"oneOf": [{"properties": {key: INTEGER}, "required": [key]} for key in "ab"]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}],
    ),
    ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [[1, "a"]], [["a"], [1, "a", 2]]),
    ({"type": "integer", "minimum": 3, "exclusiveMinimum": True}, [4], [3]),
    ({"definitions": {"a/b": INTEGER}, "$ref": "#/definitions/a~1b"}, [1], ["a"]),
    ({"$defs": {"x": {"$anchor": "n", **INTEGER}, "unused": {"uniqueItems": True}}, "$ref": "#n"}, [1], ["a"]),
    ({"properties": {"next": {"$ref": "#"}}}, [{"next": {"next": {}}}], [{"next": {"other": 1}}]),
    ({"properties": {"a": INTEGER}}, [{}, {"a": 1}], [{"b": 1}]),
    ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, [{"a": 1, "b": "x"}], [{"b": 1}]),
    ({"properties": {"a": INTEGER}, "required": ["b"]}, [{"b": 1}], [{"a": 1}]),
    (
        {"allOf": [{"properties": {key: INTEGER}, "required": [key]} for key in "ab"]},
        [{"a": 1, "b": 2}],
        [{"a": 1}, {"a": 1, "b": 2, "c": 3}],
    ),
    ({"type": "object", "propertyNames": {"pattern": "^x"}}, [{"x1": 1}], [{"y": 1}]),
    (
        record(**{"not": INTEGER, "$ref": {"const": {"uniqueItems": True}}}),
        [{"not": 1, "$ref": {"uniqueItems": True}}],
        [{}],
    ),
    (True, [1, {"a": [None]}], []),
    ({"type": "number", "multipleOf": 0.25, "maximum": 2}, [0.5, 1.75, 2.0, -8], [0.3, 2.25]),
    ({"enum": [1.0, 2.5]}, [1, 1.0, 2.5], [2]),
    (
        {"properties": {"a": INTEGER, "up": {"type": "object", "$ref": "#", "required": ["a"]}}},
        [{"up": {"a": 1, "up": {"a": 2}}}],
        [{"up": {}}, {"up": {"a": 1, "up": 1}}],
    ),
    (record(free={"type": "object", "properties": {}}), [{"free": {"x": [1]}}], [{"free": 1}]),
    ({"type": "object", "properties": {}}, [{}], [{"x": 1}]),
    (AB | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (
        AB | {"dependencies": {"a": {"properties": {"b": {"const": 2}}}}},
        [{"b": 1}, {"a": 1, "b": 2}],
        [{"a": 1, "b": 1}],
    ),
    (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    (AB | {"not": {"required": ["a", "b"]}}, [{}, {"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
    (
        AB | {"if": {"properties": {"a": {"const": 1}}, "required": ["a"]}, "then": {"required": ["b"]}},
        [{}, {"a": 2}, {"a": 1, "b": 0}],
        [{"a": 1}],
    ),
    (AB | {"minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
    ({"type": "object", "minProperties": 2}, [{"x": 1, "y": 1}, {"x": 1, "y": 1, "zx": 1}], [{"x": 1}]),
    ({"allOf": [AB], "unevaluatedProperties": STRING}, [{"a": 1, "c": "x"}], [{"a": 1, "c": 1}]),
    ({"oneOf": [INTEGER, {"type": "number"}]}, [1.5], [1]),
    (STRING | {"not": {"enum": ["", "no"]}}, ["n", "not"], ["", "no"]),
    (STRING | {"pattern": "^(?!a)"}, ["", "ba"], ["ab"]),
    ({"type": "array", "items": {"enum": [1, 12, "a"]}, "uniqueItems": True}, [[], [12, "a", 1]], [[1, "a", 1]]),
    ({"type": "array", "items": INTEGER | {"minimum": 0, "maximum": 6}, "uniqueItems": True}, [[6, 0]], [[6, 6], [7]]),
    ({"type": "array", "contains": {"const": 5}}, [[5, 1]], [[], [1]]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [2**63 - 1, -(2**63)], [2**63, -(2**63) - 1]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.797e308}, [0.001, 10**30], [0, -1]),
    (STRING | {"maxLength": 2**53 - 1}, ["é\n"], [1]),
    (record(a={"type": "STRING"}, b={"type": "dict"}), [{"a": "", "b": {}}], [{"a": 1, "b": {}}]),
    ({"properties": {"a": {"type": "array", "enum": ["x"]}, "b": INTEGER}}, [{"b": 1}], [{"a": "x"}, {"a": []}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_what_a_schema_accepts(schema, good, bad):
    language = Language(schema)
    assert [value for value in good + bad if json.dumps(value) in language] == good and not language.ignored


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999"),
        ({"type": "number"}, "1e999"),
        ({"type": "object", "minProperties": 2}, '{"x": 1, "x": 1}'),
        (AB | {"additionalProperties": True}, '{"\\u0061": "x"}'),
        (STRING | {"minLength": 2}, '"\\ud83e\\udd8a"'),
        (STRING, '"\\ud83e"'),
    ],
)
def test_what_would_be_invalid_once_it_is_parsed(schema, text):
    assert text not in Language(schema)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2100-02-29"),
        ("date-time", "2026-12-31T23:59:59.5+01:00", "2026-04-31T00:00:00Z"),
        ("duration", "P1DT12H", "P"),
        ("email", "ann.lee+x=y@mail.cs.a--b.ac.uk", "ann..lee@example.org"),
        ("hostname", "my--app.a.b.c.svc.cluster.local", "-a.example"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("uri", "https://u@[::1]:8/a%20b?c=d#e", "no scheme"),
        ("uri-reference", "../a?b", "a b"),
        ("json-pointer", "/a~1b/0", "/~2"),
        ("regex", r"^(?:([^/]+)|\d{2,4})\.$", "(a"),
    ],
)
def test_formats(name, good, bad):
    language = Language(STRING | {"format": name})
    assert json.dumps(good) in language and json.dumps(bad) not in language
    for text in filter(None, map(language.sample, range(10))):
        jsonschema.FormatChecker().check(json.loads(text), name)


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", STRING | {"not": {"format": "email"}}),
        ("oneOf", STRING | {"oneOf": [{"format": "date"}, {"format": "time"}]}),
        ("pattern", STRING | {"pattern": r"(a)\1"}),
        ("pattern", STRING | {"pattern": "(a"}),
        ("pattern", STRING | {"pattern": "^(?:a|-(?!-))+$"}),
        ("$ref", {"$ref": "http://example.invalid/schema"}),
        ("$ref", {"$ref": "#/properties/a"}),
        ("minLength", STRING | {"minLength": "three"}),
        ("enum", STRING | {"enum": None}),
        ("multipleOf", INTEGER | {"multipleOf": 0.123456789}),
    ],
)
def test_what_cannot_be_enforced_is_refused_or_named(keyword, part):
    schema = record(a=part, b=INTEGER)
    with pytest.raises(RequestError) as caught:
        Language(schema)
    assert f"{keyword} at #/properties/a " in str(caught.value)
    language = Language(schema, strict=False)
    assert language.ignored == [f"schema#/properties/a/{keyword}"] and "{}" not in language


def test_a_loose_schema_keeps_every_branch_of_a_one_of():
    language = Language({"oneOf": [INTEGER, {"type": "number"}]}, strict=False)
    assert "1" in language and language.ignored == ["schema#/oneOf"]


@pytest.mark.parametrize(
    ("part", "value", "name"),
    [
        ({"type": "array", "items": STRING, "enum": ["x"]}, ["x"], "enum"),
        ({"patternProperties": {"(?<!a)b": INTEGER}, "additionalProperties": False}, {"b": 1}, "patternProperties"),
        (AB | {"anyOf": [{"allOf": [{"$ref": "#/properties/p"}, {"required": ["a"]}]}]}, {"a": 1}, "$ref"),
    ],
)
def test_a_loose_schema_does_without_a_keyword_that_leaves_nothing(part, value, name):
    language = Language(record(p=part), strict=False)
    assert json.dumps({"p": value}) in language and language.ignored == [f"schema#/properties/p/{name}"]


@pytest.mark.parametrize("schema", [False, INTEGER | {"minimum": 2, "maximum": 1}, record(again={"$ref": "#"})])
def test_an_impossible_schema_is_refused(schema):
    with pytest.raises(RequestError, match="no finite value"):
        Language(schema)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    chain = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1900)}
    assert '{"a": {"a": {}}}' in Language({"$defs": chain | {"d1900": {}}, "$ref": "#/$defs/d0"})


def test_compiling_has_a_time_limit():
    with pytest.raises(RequestError, match="seconds to compile"):
        GrammarCompiler(BYTES, seconds=0).compile(OutputFormat("json", Garden.model_json_schema()), ReplyLayout())


@pytest.mark.parametrize("first_seed", slow_except(range(0, 400, 100), 0, 100))
def test_no_answer_is_invalid_unless_a_keyword_is_named(first_seed):
    num_checked = 0
    for seed in range(first_seed, first_seed + 100):
        schema = random_schema(random.Random(seed))
        try:
            language = Language(schema, strict=seed % 3 > 0)
        except RequestError:
            continue
        texts = [] if language.ignored else [language.shortest(), *filter(None, map(language.sample, range(5)))]
        for text in texts:
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
        num_checked += bool(texts)
    assert num_checked > 70


def test_a_range_takes_exactly_its_numbers():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 4), rng.randint(0, 2)) for _ in range(2))
        schema = {"type": rng.choice(["integer", "number"]), rng.choice(["minimum", "exclusiveMinimum"]): low - 1}
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high + 1
        language = Language(schema)
        near = [round(end + step, 3) for end in (low - 1, high + 1, 0) for step in (-10, -1, -0.001, 0, 0.001, 1, 10)]
        for number in (int(each) if each == int(each) else each for each in near):
            assert (str(number) in language) == jsonschema.Draft202012Validator(schema).is_valid(number), (
                schema,
                number,
            )
