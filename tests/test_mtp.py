"""Heads for multi-token prediction, against transformers: from safetensors, and as llama.cpp converts them."""

import logging
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import models
from support.client import VOCAB
from support.fake import outcome
from support.families import TOKENS, as_published, assert_close, edit_config
from support.mtp import HEADS, save_with_head
from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Capacity, Span, StateSpan
from tokenloom.models.architectures import build_graph, is_only_mtp, with_mtp
from tokenloom.options import Options
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings

SOME = TOKENS[:290]


def head_logits(model, head):
    """The head's cache is filled for most of the tokens at once, and then it runs for a few at a time."""
    graph = with_mtp(build_graph(models.checkpoint(model)), models.checkpoint(head))
    backend = NativeBackend(graph, Capacity(2048), "none")
    whole = Span(SOME, 0, list(range(10)), 2, state=StateSpan(0, 0, len(SOME)))
    previous = np.roll(backend.forward([whole]).hidden_states(), 1, axis=0)
    backend.forward_mtp([whole._replace(tokens=SOME[:200], wanted=0)], previous[:200])
    rows = []
    for start in (1, *range(200, 290, 9)):
        span = whole._replace(tokens=SOME[start : start + 9], start=start, wanted=9)
        rows.append(backend.forward_mtp([span], previous[start : start + 9]).logits(0, 9).copy())
    return np.concatenate(rows)


def assert_matches(got, expected):
    assert_close(got[:9], expected[:9])  # where a key at position 0 would show
    assert_close(got[9:], expected[199:])


@pytest.mark.parametrize("family", HEADS)
def test_a_head_matches_transformers(family, tmp_path):
    expected = save_with_head(tmp_path, family)(SOME)
    assert_matches(head_logits(tmp_path, tmp_path), expected)


@pytest.mark.extras
def test_a_converted_head_matches_transformers_in_the_models_file_or_its_own(tmp_path):
    expected = {}
    for family in HEADS:
        folder = tmp_path / family.replace(" ", "-")
        expected[folder] = save_with_head(folder, family)(SOME)
        edit_config(folder, lambda config, family=family: as_published(family, config))
    for kind in ("f32", "f32-mtp"):
        command = [sys.executable, Path(__file__).parent / "support/convert.py", os.environ["LLAMA_CPP_SOURCE"], kind]
        done = subprocess.run([*command, *expected], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
    for folder, logits in expected.items():
        whole, head = folder / "model-f32.gguf", folder / "model-f32-mtp.gguf"
        assert is_only_mtp(models.checkpoint(head)) and not is_only_mtp(models.checkpoint(whole))
        assert_matches(head_logits(whole, whole), logits)
        assert_matches(head_logits(whole, head), logits)


def answers(folder, **settings):
    options = Options(seed=1, max_tokens=40, logprobs=1, allowed_token_ids=[260, 282, 284], temperature=3, n=2)
    with closing(open_loader(EngineSettings(model=str(folder), threads=1, **settings)).load()) as model:
        if drafter := model.engine._drafter:
            models.always_draft(model.engine)
        prompts = [RawPrompt(TOKENS[:70]), RawPrompt(TOKENS[:45])]
        return outcome(model.engine.submit(model.prepare(prompts, options).request)), drafter


@pytest.mark.parametrize("family", ["qwen3.5", "glm", "nemotron moe"])
def test_a_head_drafts_by_default_and_changes_no_bit(family, tmp_path):
    save_with_head(tmp_path, family, vocab_size=VOCAB)
    expected, drafter = answers(tmp_path, mtp=False)
    assert drafter is None
    got, drafter = answers(tmp_path)
    assert got == expected and drafter.num_right > 10 and drafter.num_wrong > 0


def test_a_broken_head_is_left_out(tmp_path, caplog):
    save_with_head(tmp_path, "qwen3.5", vocab_size=VOCAB)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["mtp.pre_fc_norm_hidden.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with caplog.at_level(logging.WARNING):
        assert answers(tmp_path)[1] is None
    assert "MTP head is not used" in caplog.text
