"""`close_json`: any path ends validly within its tokens."""

import json

import jsonschema
import pytest

from support.client import record
from support.gardens import Branch, Garden
from support.grammars import Language
from tokenloom.chat.families import THINKING
from tokenloom.chat.layout import ReplyLayout, ReplyStart
from tokenloom.decoding.compiler import GrammarCompiler

INTEGER, STRING, AGAIN = {"type": "integer"}, {"type": "string"}, {"$ref": "#"}
NUMBER = {"type": "number"}
FORMATTED = {
    "regex": "^(a|[a-f]+)$",
    "email": "ann@a-b.org",
    "uri": "https://a.org/b%20c",
    "date-time": "2026-12-26T10:00:00+01:00",
}
RECURSIVE = [
    record(rest={"anyOf": [AGAIN, {"type": "null"}]}),
    {"anyOf": [record(a=AGAIN, b=AGAIN), record(z=INTEGER)]},
    {"anyOf": [{"type": "array", "items": AGAIN, "minItems": 3}, record(a=AGAIN), record(zebra={"const": "far"})]},
]


@pytest.fixture(scope="module")
def real(tokenizer):
    return {"compiler": GrammarCompiler(tokenizer), "tokenizer": tokenizer}


@pytest.mark.parametrize(
    "schema", [Garden.model_json_schema(), {"type": "object"}, Branch.model_json_schema(), *RECURSIVE]
)
@pytest.mark.parametrize("thinking", [None, THINKING["think"].after("<think>")])
def test_any_path_closes_validly_in_time(real, schema, thinking):
    language = Language(schema, layout=ReplyLayout(ReplyStart(thinking)), **real)
    for seed, spare in enumerate([0, 1, 5, 30, 90, 200]):
        text = language.closed_sample(seed, spare, thinking_budget=12)
        jsonschema.validate(json.loads(text.split("</think>", 1)[-1] if thinking else text), schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (RECURSIVE[0], {"rest": {"rest": {"rest": None}}}),
        (RECURSIVE[1], {"a": {"a": {"z": 10}, "b": {"z": 1}}, "b": {"z": 2}}),
        (RECURSIVE[2], [{"a": {"zebra": "far"}}] * 3),
        (record(score=NUMBER, count=INTEGER, why=STRING), {"score": 0.85, "count": -25, "why": "So, [it] is}."}),
        ({"type": "array", "items": NUMBER, "minItems": 2}, [0.25, 1e-07, 3]),
        (
            record(a=INTEGER | {"multipleOf": 15}, b=INTEGER | {"multipleOf": 1000}, c=STRING),
            {"a": 45, "b": 12000, "c": ""},
        ),
        (record(**{f"p{n}": NUMBER for n in range(300)}), {f"p{n}": 0.5 for n in range(300)}),
        (record(**{name: STRING | {"format": name} for name in FORMATTED}, last=INTEGER), FORMATTED | {"last": 1}),
    ],
    ids=range(8),
)
def test_an_answer_is_not_closed_while_there_is_room(real, schema, value):
    language = Language(schema, **real)
    closer, grammar = language.closer(), language.grammar.copy()
    plan = closer.first(grammar, 9000)
    tokens = real["tokenizer"].encode_fragment(json.dumps(value))
    for index, token in enumerate(tokens[:150]):
        plan = closer.after(grammar, token, plan, 9000)
        assert plan is not None, real["tokenizer"].decode(tokens[: index + 1])
        grammar.advance([token])


@pytest.mark.parametrize(
    "rule",
    [
        *({"format": name} for name in ("email", "uri", "uuid", "date-time", "hostname", "ipv6", "duration")),
        *(
            {"pattern": text}
            for text in ("foo", r"^.*\.json$", r"^[^@]+@[^@]+\.[a-z]{2,}$", r"^[^\]]*$", r"^\d{3}-\d{4}$")
        ),
        {"pattern": r"^(?=.*[A-Z])(?=.*\d)(?=.*[!#]).{12,}$"},
        {"minLength": 90},
    ],
    ids=str,
)
def test_strings_with_rules_close_in_time(real, rule):
    language = Language(record(a=STRING | rule, b=INTEGER), **real)
    assert all(language.closed_sample(seed, 20) in language for seed in range(2))


@pytest.mark.parametrize(
    ("kind", "value", "shortest"),
    [
        ("regex", r"[^.]*END\.", "END."),
        ("json", RECURSIVE[1], '{"z": 0}'),
        ("json", {"enum": ["a very long option that has many words in it", "z"]}, '"z"'),
    ],
)
def test_the_shortest_answer_is_found(kind, value, shortest):
    assert Language(value, kind).shortest() == shortest
