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


@pytest.mark.parametrize("schema", RECURSIVE)
def test_a_recursive_answer_is_not_closed_while_there_is_room(schema):
    language = Language(schema)
    closer, grammar = language.closer(), language.grammar.copy()
    deep = {0: '{"rest": {"rest": {', 1: '{"a": {"a": {"a', 2: '[[{"a": ['}[RECURSIVE.index(schema)]
    plan = closer.first(grammar, 500)
    for token in language._tokenizer.encode_fragment(deep):
        plan = closer.after(grammar, token, plan, 500)
        assert plan is not None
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
