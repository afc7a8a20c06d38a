"""Schemas and grammars: what is accepted, what is refused, and closing in time."""

import datetime
import enum
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from support.client import record
from support.grammars import accepts, text_of, wander
from tokenloom.decoding.closing import Closer, literals_in
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.guide import Constraints, Guide
from tokenloom.errors import RequestError
from tokenloom.options import OutputFormat
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.reasoning import Thinking

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.fixture(scope="module")
def compiled(tokenizer):
    compiler = GrammarCompiler(tokenizer)
    return lambda value, kind="json", strict=True, layout=None: compiler.compile(
        OutputFormat(kind, value, strict, "schema"), layout or ReplyLayout()
    )


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    weight: Annotated[float, pydantic.Field(gt=0, le=9)]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]]


class Garden(pydantic.BaseModel):
    tree: Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]
    either: Leaf | Colour | int | None
    counts: dict[Colour, int]
    pair: tuple[bool, Annotated[str, pydantic.Field(min_length=9, max_length=30)]]
    day: datetime.date
    key: uuid.UUID
    code: Annotated[str, pydantic.Field(pattern=r"^[a-z]+@[a-z]+\.org$")]
    notes: dict[str, list[str]] = {}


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
    ({"$defs": {"x": {"$anchor": "n", **INTEGER}, "unused": {"not": {}}}, "$ref": "#n"}, [1], ["a"]),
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
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_what_a_schema_accepts(compiled, tokenizer, schema, good, bad):
    grammar, ignored = compiled(schema)
    assert [value for value in good + bad if accepts(grammar, tokenizer, json.dumps(value))] == good and not ignored


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": STRING}),
        ("if", {"if": STRING, "then": {"minLength": 2}}),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("pattern", STRING | {"pattern": "^(?!a)"}),
        ("pattern", STRING | {"pattern": "(a"}),
        ("format", STRING | {"format": "regex"}),
        ("$ref", {"$ref": "http://example.invalid/schema"}),
        ("minLength", STRING | {"minLength": "three"}),
    ],
)
def test_what_cannot_be_enforced_is_refused_or_named(compiled, tokenizer, keyword, part):
    schema = record(a=part, b=INTEGER)
    with pytest.raises(RequestError) as caught:
        compiled(schema)
    assert f"{keyword} at #/properties/a " in str(caught.value)
    grammar, ignored = compiled(schema, strict=False)
    assert ignored == [f"schema#/properties/a/{keyword}"] and not accepts(grammar, tokenizer, "{}")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("json", False),
        ("json", INTEGER | {"minimum": 2, "maximum": 1}),
        ("json", {"$ref": "#"}),
        (
            "json",
            {"$defs": {f"d{n}": record(a={"$ref": f"#/$defs/d{n + 1}"}) for n in range(5000)}, "$ref": "#/$defs/d0"},
        ),
        ("regex", "(a"),
        ("grammar", "root ::= missing"),
        ("grammar", "start: ("),
    ],
)
def test_an_impossible_constraint_is_refused(compiled, kind, value):
    with pytest.raises(RequestError, match="schema"):
        compiled(value, kind)


def test_a_long_chain_of_references_does_not_overflow_the_stack(compiled, tokenizer):
    chain = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1900)}
    grammar, _ = compiled({"$defs": chain | {"d1900": {}}, "$ref": "#/$defs/d0"})
    assert accepts(grammar, tokenizer, '{"a": {"a": {}}}')


def test_compiling_has_a_time_limit(tokenizer):
    with pytest.raises(RequestError, match="seconds to compile"):
        GrammarCompiler(tokenizer, seconds=0).compile(OutputFormat("json", Garden.model_json_schema()), ReplyLayout())


def test_a_failure_in_mid_answer_raises(compiled, tokenizer):
    grammar, _ = compiled("[ab]+", "regex")
    with pytest.raises(RequestError, match="cannot be followed"):
        grammar.advance(tokenizer.encode("z"))


@pytest.mark.parametrize("schema", [Garden.model_json_schema(), {"type": "object"}, Branch.model_json_schema()])
@pytest.mark.parametrize("thinking", [None, Thinking("<think>", "</think>", opened=True)])
def test_any_path_closes_validly_in_time(compiled, tokenizer, schema, thinking):
    grammar, _ = compiled(schema, layout=ReplyLayout(thinking))
    closer = Closer(tokenizer, ["</think>"])
    least = len(closer.first(grammar, 1000))
    for seed, remaining_tokens in enumerate([least, least + 1, least + 5, least + 30, least + 90, least + 200]):
        guide = Guide(
            Constraints(grammar, thinking, 12, closer, closer.first(grammar, remaining_tokens)),
            tokenizer,
            remaining_tokens,
        )
        tokens = wander(guide, tokenizer, seed)
        assert len(tokens) <= remaining_tokens
        answer = text_of(tokens, tokenizer).split("</think>", 1)[-1] if thinking else text_of(tokens, tokenizer)
        jsonschema.validate(json.loads(answer), schema)


@pytest.mark.parametrize(
    "rule",
    [
        *({"format": name} for name in ("email", "uri", "uuid", "date-time", "hostname", "ipv6", "duration")),
        *(
            {"pattern": text}
            for text in ("foo", r"^.*\.json$", r"^[^@]+@[^@]+\.[a-z]{2,}$", r"^[^\]]*$", r"^\d{3}-\d{4}$")
        ),
        {"minLength": 90},
    ],
    ids=str,
)
def test_strings_with_rules_close_in_time(compiled, tokenizer, rule):
    schema = record(a=STRING | rule, b=INTEGER)
    grammar, closer = compiled(schema)[0], Closer(tokenizer, [], list(literals_in(schema, False)))
    for seed in range(2):
        plan = closer.first(grammar, 50)
        text = text_of(
            wander(Guide(Constraints(grammar, None, None, closer, plan), tokenizer, 50), tokenizer, seed), tokenizer
        )
        assert len(plan) <= 50 and accepts(grammar, tokenizer, text)


def test_a_regex_and_a_recursive_union_can_be_closed(compiled, tokenizer):
    assert (
        tokenizer.decode(
            Closer(tokenizer, [], list(literals_in(r"[^.]*END\.", True))).first(compiled(r"[^.]*END\.", "regex")[0], 9)
        )
        == "END."
    )
    grammar, _ = compiled({"anyOf": [record(a={"$ref": "#"}, b={"$ref": "#"}), record(z=INTEGER)]})
    assert json.loads(tokenizer.decode(Closer(tokenizer, []).first(grammar, 8))).keys() == {"z"}


def test_the_shortest_answer_is_searched_for(compiled, tokenizer):
    grammar, _ = compiled({"enum": ["a very long option that has many words in it", "z"]})
    assert tokenizer.decode(Closer(tokenizer, []).first(grammar, 3)) == '"z"'
