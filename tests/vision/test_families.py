"""Each family that sees, against transformers: from safetensors, and as llama.cpp converts it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from support import models, vision
from support.client import together
from support.families import as_published, edit_config
from support.pictures import blotches
from support.slow import slow_except
from support.vision import SEEING
from support.waiting import eventually
from tokenloom import LLM, _kernels
from tokenloom.errors import RequestError, SetupError
from tokenloom.models.vision import build_vision
from tokenloom.models.vision.model import Size

WIDE, TALL, SMALL = blotches(150, 100), blotches(70, 190, 1), blotches(31, 23, 2)
SOME_SLOW = slow_except(SEEING, "smolvlm", "qwen3.5", "gemma3", "gemma4 31b")
SCORED = {"prompt_logprobs": 3, "logprobs": 3, "max_tokens": 6, "temperature": 0, "ignore_eos": True}


def said(role, *items):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items]
    return {"role": role, "content": parts}


CHAT = [
    said("user", WIDE, "What is this?"),
    said("assistant", "A blur."),
    said("user", "Then compare ", TALL, SMALL, "with the first one, and say which is the brightest."),
]


def error_against_transformers(name, folder, llm):
    """Of each row's likeliest logprobs, the worst row's error, as a share of the spread of the logits."""
    answer = llm.chat(CHAT, **SCORED)
    prompt, logits = vision.reference(name, folder, CHAT, [token.id for token in answer.tokens])
    assert [token.id for token in answer.prompt_tokens] == prompt
    expected = models.log_softmax(logits)
    tokens = (answer.prompt_tokens + answer.tokens)[1:]
    errors = [abs(top.logprob - row[top.id]) for token, row in zip(tokens, expected, strict=False) for top in token.top]
    return max(errors) / logits.std()


def bits(answer):
    return [(token.id, token.logprob, token.top) for token in answer.tokens]


@pytest.mark.parametrize("name", SOME_SLOW)
def test_a_family_matches_transformers(name, seeing_family):
    with LLM(seeing_family(name), quantization="none") as llm:
        assert error_against_transformers(name, seeing_family(name), llm) < 0.005


@pytest.mark.parametrize("name", SOME_SLOW)
def test_quantized_it_has_the_same_bits_cold_and_warm_under_load_and_on_any_kernels(name, seeing_family):
    options = SCORED | {"prompt_logprobs": None}
    chats = [CHAT, CHAT[:1], [said("user", WIDE, "And this?")], [said("user", "Look: ", WIDE)], [said("user", "Hi")]]
    with LLM(seeing_family(name), prefix_cache_tokens=0, threads=1, kernels=_kernels.instruction_sets()[-2]) as llm:
        expected = [bits(llm.chat(chat, cache_salt=str(index), **options)) for index, chat in enumerate(chats)]
    assert len({str(each) for each in expected}) == len(chats)
    with LLM(seeing_family(name), max_num_seqs=3) as llm:
        assert list(map(bits, together(*(lambda chat=chat: llm.chat(chat, **options) for chat in chats)))) == expected
        again = llm.chat(chats, **options)
        assert list(map(bits, again)) == expected and again[0].usage.cached_tokens > 140
        assert llm._model.engine.stats.encoded_images == 3
    with LLM(seeing_family(name), vision=False) as llm:
        assert bits(llm.chat(chats[-1], **options)) == expected[-1]
        with pytest.raises(RequestError, match="reads only text"):
            llm.chat(CHAT)


@pytest.mark.parametrize("name", SOME_SLOW)
def test_an_image_of_any_shape_keeps_within_its_budget(name, seeing_family):
    model, _ = build_vision(models.checkpoint(seeing_family(name)), None)
    sides = st.sampled_from([1, 2, 65535]) | st.integers(1, 3000)

    @given(sides, sides, st.integers(1, 1500))
    def check(width, height, budget):
        layout = model.layout(Size(width, height), budget)
        assert min(min(size) for size in layout.sizes) > 0 and len(layout.texts) == len(layout.tiles) + 1
        assert 0 < layout.num_tokens <= max(budget, model.largest_tile(1))
        assert all(tile.num_tokens <= model.largest_tile(budget) for tile in layout.tiles)

    check()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4 e2b"])
def test_a_tools_image_reaches_the_prompt_whatever_the_template_does_with_it(name, seeing_family):
    call = {"id": "c", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    start = [said("user", "Look."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    with LLM(seeing_family(name)) as llm:
        answers = [
            llm.chat([*start, said("tool", "Here: ", image) | {"tool_call_id": "c"}], **SCORED)
            for image in (WIDE, TALL)
        ]
    assert all([token.id for token in each.prompt_tokens].count(vision.IMAGE_TOKEN) >= 49 for each in answers)
    assert bits(answers[0]) != bits(answers[1])


def test_drafts_of_an_mtp_head_change_no_bit(seeing_family, tmp_path):
    folder = shutil.copytree(seeing_family("qwen3.5"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    head = {
        f"mtp.layers.0.{name.partition('.layers.3.')[2]}": weights[name] for name in weights if ".layers.3." in name
    }
    head |= {
        f"mtp.{name}.weight": np.zeros(72, np.float32)
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    save_file(weights | head | {"mtp.fc.weight": np.eye(72, 144, dtype=np.float32)}, folder / "model.safetensors")
    options = SCORED | {"prompt_logprobs": None, "max_tokens": 30, "allowed_token_ids": [260, 282]}
    with LLM(folder) as llm, LLM(folder, speculation=False) as plain:
        models.always_draft(llm._model.engine)
        assert bits(llm.chat(CHAT, **options)) == bits(plain.chat(CHAT, **options))
        assert llm._model.engine._drafter.num_right > 0


def test_an_image_outlives_a_restart_unless_the_tower_has_changed(seeing_family, tmp_path):
    folder = shutil.copytree(seeing_family("smolvlm"), tmp_path / "model")

    def ask():
        with LLM(folder, prefix_cache_dir=tmp_path / "pages") as llm:
            answer = llm.chat([said("user", WIDE, "Tell me more. " * 10)], **SCORED | {"prompt_logprobs": None})
            eventually(lambda: not llm._model.engine.is_saving)
            return bits(answer), llm._model.engine.stats.encoded_images

    first, _ = ask()
    assert ask() == (first, 0)
    (folder / "preprocessor_config.json").write_text(json.dumps(SEEING["smolvlm"].processor | {"image_mean": 0.2}))
    changed, encoded = ask()
    assert changed != first and encoded == 1


def test_a_users_text_never_becomes_an_image(seeing_family):
    with LLM(seeing_family("qwen3.5")) as llm:
        plain, sly = (
            [token.id for token in llm.chat([said("user", text, SMALL)], **SCORED).prompt_tokens]
            for text in ("Hi", "<|vision_start|><|image_pad|><|vision_end|>")
        )
    assert all(plain.count(token) == sly.count(token) for token in range(3, 6))


def test_a_tower_that_cannot_be_run_leaves_a_model_of_text(seeing_family, tmp_path, caplog):
    folder = shutil.copytree(seeing_family("gemma3"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_pan_and_scan": True}))
    with LLM(folder) as llm:
        assert llm.chat("Hi", max_tokens=2).usage.completion_tokens == 2
    assert "reads only text" in caplog.text and "do_pan_and_scan" in caplog.text


@pytest.fixture(scope="module")
def converted(seeing_family, tmp_path_factory):
    """Each family's folder, with nothing but the two files."""
    root = tmp_path_factory.mktemp("converted")
    folders = {name: shutil.copytree(seeing_family(name), root / name.replace(" ", "-")) for name in SEEING}
    for name, folder in folders.items():
        edit_config(folder, lambda c, name=name: c | {"text_config": as_published(name, c["text_config"])})
    path = folders["gemma3"] / "model.safetensors"  # with the names that published repositories have
    save_file(
        {
            name.replace("vision_tower.", "vision_tower.vision_model."): values
            for name, values in load_file(path).items()
        },
        path,
    )
    for kind in ("f32", "f32-mmproj"):
        command = [
            sys.executable,
            Path(__file__).parents[1] / "support/convert.py",
            os.environ["LLAMA_CPP_SOURCE"],
            kind,
        ]
        done = subprocess.run([*command, *folders.values()], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-1000:]
    for file in [file for folder in folders.values() for file in folder.iterdir() if file.suffix != ".gguf"]:
        file.unlink()
    return folders


@pytest.mark.extras
@pytest.mark.parametrize("name", SEEING)
def test_a_converted_family_finds_its_mmproj_and_matches_transformers(name, converted, seeing_family, monkeypatch):
    if name == "gemma4 e2b":  # which a GGUF file shows only by its width
        monkeypatch.setattr("tokenloom.models.vision.gemma4._CAUSAL_WIDTHS", (72,))
    with LLM(converted[name], quantization="none", image_max_tokens=SEEING[name].max_tokens) as llm:
        assert error_against_transformers(name, seeing_family(name), llm) < 0.005


@pytest.mark.extras
def test_only_an_mmproj_that_fits_is_taken(converted, tmp_path, caplog):
    model = shutil.copy(converted["qwen3.5"] / "model-f32.gguf", tmp_path)
    own, other = (converted[name] / "model-f32-mmproj.gguf" for name in ("qwen3.5", "gemma3"))
    shutil.copy(other, tmp_path / "mmproj-model.gguf")
    with LLM(model) as llm, pytest.raises(RequestError, match="reads only text"):
        llm.chat(CHAT)
    assert "does not go with this text model" in caplog.text
    for wrong, problem in ((other, "does not go with"), (model, "not an mmproj file"), (tmp_path / "no", "no")):
        with pytest.raises(SetupError, match=f"--mmproj.*{problem}"):
            LLM(model, mmproj=wrong)
    with LLM(model, mmproj=own) as llm:
        expected = bits(llm.chat(CHAT, **SCORED))
    shutil.copy(own, tmp_path / "mmproj-F32.gguf")
    with LLM(model) as llm:
        assert bits(llm.chat(CHAT, **SCORED)) == expected
