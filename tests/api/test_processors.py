"""Logits processors, against the real server."""

import pytest

from support.client import CAT, CHAT, DOG, EOS, FLAG, GREEN, TEXT, force, json_format, together, valid
from support.processors import RAISED
from tokenloom.decoding.processor_loading import load_processors
from tokenloom.decoding.processors import ProcessorKind
from tokenloom.errors import SetupError


def using(name, **args):
    return [{"name": name, "args": args}]


def test_the_examples_work(server):
    pets = {str(CAT): 100, str(DOG): 80, str(GREEN): 60}
    for choice in server.both(TEXT, logit_bias=pets, logits_processors=using("no_repeat", window=2), max_tokens=4):
        assert choice.text == " cat dog green cat"
    wound = server.one(CHAT, logit_bias=force(CAT), logits_processors=using("WindDown", after=3, slope=500))
    assert (wound.text, wound.finish) == (" cat" * 4, "stop")


def test_each_choice_has_its_own_and_it_sees_no_dropped_draft(server):
    fields = {"prompt": " cat dog dog green" * 5, "n": 2, "max_tokens": 12}
    choices = server.choices(TEXT, logits_processors=using("Counter", cycle=[CAT, DOG, DOG]), **fields)
    assert [choice.text for choice in choices] == [" cat dog dog" * 4] * 2


def test_after_a_banned_string_it_is_replayed(server):
    counter = using("Counter", cycle=[CAT, CAT, DOG, DOG], runner_up=GREEN)
    choice = server.one(TEXT, logits_processors=counter, banned_strings=["dog dog"], max_tokens=8, logprobs=0)
    assert choice.text == "".join(choice.columns["tokens"]) == " cat cat green dog" * 2


def test_the_grammar_comes_after_it(server):
    choice = server.one(CHAT, logits_processors=using("Counter", cycle=[EOS]), response_format=json_format(FLAG))
    assert valid(choice.text, FLAG).keys() == {"ok"}


@pytest.mark.parametrize(
    "processors",
    [
        using("missing"),
        using("os:system"),
        using("no_repeat", widow=1),
        using("no_repeat", window="wide"),
        using("Counter"),
        [{"qualname": "a.b"}],
    ],
)
def test_a_wrong_name_or_argument_is_a_400(server, processors):
    assert "logits_processors" in server.refused(CHAT, logits_processors=processors, stream=True)["param"]


@pytest.mark.parametrize(
    ("how", "cause"),
    [*((how, "on purpose") for how in RAISED), ("nan", "NaN"), ("short", "shape"), ("nothing", "-inf")],
)
def test_a_failure_ends_only_its_own_request(server, how, cause):
    fields = {"logits_processors": using("misbehave", how=how)}
    whole, streamed, other = together(
        lambda: server.post(CHAT, **fields),
        lambda: server.chunks(CHAT, stream=True, **fields),
        lambda: server.one(CHAT, logit_bias=force(CAT), max_tokens=6),
    )
    assert whole.status_code == 500 and cause in whole.json()["error"]["message"]
    assert cause in streamed[-1]["error"]["message"] and other.text == " cat" * 6


def test_one_that_exits_as_it_is_made_fails_only_its_request(server):
    response = server.post(CHAT, logits_processors=using("ExitsWhenMade"))
    assert response.status_code == 500 and "SystemExit" in response.json()["error"]["message"]
    server.alive()


class NotCallable:
    pass


class TooFew:
    def __call__(self, logits):
        pass


async def waits(tokens, logits):
    pass


@pytest.mark.parametrize("target", [lambda logits: logits, NotCallable, TooFew, waits, 7])
def test_a_wrong_signature_is_caught_at_start_up(target):
    with pytest.raises(SetupError, match="must be a function"):
        ProcessorKind("bad", target)


def test_a_module_and_an_entry_point_are_loaded(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(
        "[tokenloom.logits_processors]\ncount = support.processors:Counter\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load_processors(["bad=support.processors:misbehave"]).keys() == {"count", "bad"}
    for spec in ("nameless", "a=no.such.module:f", "a=missing.py:f", "a=support.processors:missing"):
        with pytest.raises(SetupError):
            load_processors([spec])
