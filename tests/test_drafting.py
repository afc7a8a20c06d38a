"""What a draft model or an MTP head saves, and when it is left alone, over the fake backend."""

import pytest

from support.fake import outcome, rig
from support.waiting import eventually
from tokenloom.decoding.ngram_proposer import NgramProposer
from tokenloom.options import Options, OutputFormat
from tokenloom.serving.inputs import RawPrompt

KINDS = {"full": {}, "window": {"window": 7}, "state": {"states": 50}, "all": {"window": 18, "states": 50}}
LONG = {"context": 3000, "pages": 3000}


@pytest.fixture
def no_ngrams(monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda self, min_accept_prob: [])


def answer(made, length=60, prompt=(1, 2, 3), **fields):
    options = Options(**{"seed": 1, "max_tokens": length, "ignore_eos": True} | fields)
    return outcome(made.submit([RawPrompt(list(prompt))], options))


SAMPLING = [
    {},
    {"temperature": 0},
    {"temperature": 2, "top_k": 5, "top_p": 0.9, "n": 3},
    {"presence_penalty": 1, "frequency_penalty": 0.2, "logit_bias": {"3": 2}},
    {"output_format": OutputFormat("regex", "([abc]{3}dddd){20}")},
]


@pytest.mark.parametrize("fields", SAMPLING, ids=lambda fields: " ".join(fields))
@pytest.mark.parametrize(("kind", "draft"), [*((kind, 0.0) for kind in KINDS), ("full", "mtp")])
def test_a_draft_with_the_same_logits_is_always_right(kind, draft, fields, no_ngrams):
    with rig(**KINDS[kind]) as plain, rig(draft=draft, **KINDS[kind]) as made:
        assert answer(made, **fields) == answer(plain, **fields)
        assert made.engine.stats.accepted_tokens == made.engine.stats.draft_tokens > 5
        if "output_format" not in fields:
            assert len(made.backend.steps) < 20


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_guesses_are_taken_back_without_reading_anything_again(kind, no_ngrams):
    with rig(draft=0.3, **KINDS[kind]) as made:
        answer(made, prompt=[1, 2, 3] * 10)
        stats = made.engine.stats
        assert 0.3 * stats.draft_tokens < stats.accepted_tokens < 0.9 * stats.draft_tokens
        assert max(made.draft.steps[1:]) <= 2


def test_a_batch_is_drafted_together(no_ngrams):
    with rig(draft=0.0) as made:
        answer(made, n=6)
        assert max(made.draft.logit_rows) == 6 and len(made.draft.steps) < 60


def test_a_conversation_is_read_once_by_the_draft_model_too():
    with rig(draft=0.0, **LONG) as made:
        for ending in (1, 2):
            answer(made, 20, [1, 2, 4] * 200 + [ending])
        assert 600 < sum(made.draft.steps) < 700


def test_the_mtp_head_lacks_a_hidden_state_only_at_a_start_or_a_cache_hit():
    with rig(draft="mtp", budget=7) as made:
        for ending in (1, 2):
            answer(made, 20, [1, 2, 4] * 10 + [ending])
        assert made.mtp.num_unknown == 2


def test_a_useless_draft_model_is_left_alone_until_it_comes_good(no_ngrams):
    with rig(draft=1.0, **LONG) as made:
        made.draft_costs.seconds = 0.4
        answer(made, 700, temperature=0)
        assert len(made.draft.steps) < 80
        made.draft.wrong_share = 0.0
        answer(made, 1500, temperature=0, prompt=[4])
        assert made.engine.stats.accepted_tokens > 300


def test_a_draft_model_that_is_too_slow_is_only_probed(no_ngrams):
    with rig(draft=0.0, **LONG) as made:
        made.draft_costs.seconds = 1.5
        answer(made, 300)
        assert 0 < len(made.draft.steps) < 30


def test_a_long_prompt_is_not_read_for_a_short_answer(no_ngrams):
    with rig(draft=0.0, **LONG) as made:
        made.draft_costs.row_seconds = 0.02  # so the prompt costs as much as 20 tokens, or as drafts save on 67
        answer(made, 50, [1, 2] * 500)
        assert not made.draft.steps
        answer(made, 300, [1, 2] * 500)
        assert 150 < made.engine.stats.accepted_tokens < 200


@pytest.mark.parametrize(("prediction", "is_right"), [("a" * 70, True), ("b" * 70, False)])
def test_sure_ngrams_spare_the_draft_model(prediction, is_right):
    with rig(draft=0.0) as made:
        options = Options(prediction=prediction, allowed_token_ids=[1], max_tokens=60)
        *_, (*_, finish) = made.submit([RawPrompt([2])], options)
        assert (finish.usage.accepted_prediction_tokens > 50) == is_right == (not made.draft.steps)


def test_a_models_drafts_do_not_count_as_the_prediction(no_ngrams):
    with rig(draft=0.0) as made:
        *_, (*_, finish) = made.submit([RawPrompt([2])], Options(prediction="a" * 70, allowed_token_ids=[1]))
        assert made.engine.stats.accepted_tokens > 50 and finish.usage.accepted_prediction_tokens == 0


def test_the_draft_models_memory_gives_way_to_the_served_models():
    with rig(draft=0.0, cache_budget=25) as made, rig() as plain:
        assert answer(made, 90) == answer(plain, 90)
        assert made.engine.stats.accepted_tokens > 10 and made.engine.stats.preemptions <= 1
    eventually(lambda: made.draft.closed and not made.account.ledger.accounts)
