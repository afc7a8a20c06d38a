"""Which models can draft for which, and that a draft model's memory is accounted for."""

import json

import pytest

from support import models
from support.client import VOCAB
from support.families import edit_config
from support.tiny import write_model
from tokenloom import LLM
from tokenloom.backends.runtime import current_runtime
from tokenloom.cli.configuration import SERVE
from tokenloom.cli.flags import SettingSources
from tokenloom.errors import SetupError


@pytest.mark.parametrize("draft_vocab", [VOCAB, VOCAB + 256])
def test_a_draft_may_pad_the_vocabulary_otherwise_and_have_a_shorter_context(draft_vocab, tmp_path):
    served = write_model(tmp_path / "served", vocab=VOCAB + 128)
    draft = write_model(tmp_path / "draft", vocab=draft_vocab)
    edit_config(draft, lambda config: config | {"max_position_embeddings": 40})
    fields = {"max_tokens": 60, "seed": 1, "logprobs": 0, "allowed_token_ids": [300, 301, VOCAB + 5], "temperature": 9}
    with LLM(served) as plain, LLM(served, draft_model=draft) as drafted:
        models.always_draft(drafted._model.engine)
        expected, got = ([token.id for token in llm.complete("Hi", **fields).tokens] for llm in (plain, drafted))
        assert got == expected and VOCAB + 5 in got
        assert 5 < drafted._model.engine._drafter.num_right < 40


def test_both_models_are_in_the_ledger_until_they_are_closed(instant):
    accounts = current_runtime().memory.accounts
    before = len(accounts)
    with LLM(instant, draft_model=str(instant)):
        assert len(accounts) == before + 2
    assert len(accounts) == before
    with LLM(instant, draft_model=str(instant), speculation=False):
        assert len(accounts) == before + 1


def test_another_vocabulary_or_an_assistant_is_refused_by_name(instant, tmp_path):
    path = write_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {text: token ^ 1 if token >= 1000 else token for text, token in vocab.items()}
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="needs the same vocabulary"):
        LLM(instant, draft_model=str(tmp_path))
    edit_config(tmp_path, lambda config: config | {"model_type": "gemma4_assistant"})
    with pytest.raises(SetupError, match="is an assistant"):
        LLM(instant, draft_model=str(tmp_path))


def test_a_missing_draft_is_named_as_the_draft(instant, tmp_path):
    with pytest.raises(SetupError, match=r"^--draft-model: .*nope\.gguf"):
        LLM(instant, draft_model=tmp_path / "nope.gguf")


def test_vllms_speculative_config_names_the_draft_model():
    config = '{"method": "draft_model", "model": "small", "num_speculative_tokens": 3}'
    sources = SettingSources(SERVE, ["big", "--speculative-config", config])
    assert [(each.draft_model, each.max_draft_tokens) for each in sources.models()] == [("small", 3)]
    assert sources.idle_flags == ["--speculative-config.method"]


def test_llama_servers_flags_work_and_other_models_do_not_inherit_the_draft(tmp_path):
    (tmp_path / "config.toml").write_text('[[models]]\nmodel = "other"\n')
    flags = f"big -md small --spec-draft-n-max 3 --spec-type draft-simple -ctk q8_0 --config {tmp_path}/config.toml"
    first, second = SettingSources(SERVE, flags.split()).models()
    assert (first.draft_model, first.max_draft_tokens, first.kv_types) == ("small", 3, ("q8_0", "auto"))
    assert second.draft_model is None
