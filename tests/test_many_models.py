"""LoRA adapters, and several models in one server."""

import copy
import json

import numpy as np
import peft
import pytest
import torch

from support import models
from support.client import TEXT, force, together
from support.families import QWEN_WITH_VISION
from support.gguf_files import write_gguf
from support.server import serving
from tokenloom.errors import SetupError
from tokenloom.models.architectures import build_graph
from tokenloom.models.lora import read_lora, with_lora

TOKENS = np.random.default_rng(0).integers(20, 300, 70).tolist()
ADAPTERS = {
    "one": {"r": 4, "target_modules": "all-linear"},
    "two": {"r": 40, "target_modules": ["o_proj", "down_proj"], "use_rslora": True, "alpha_pattern": {"o_proj": 3}},
}


def adapt(base, folder, **config):
    torch.manual_seed(1)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False, **config)).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("shape", "as_gguf"),
    [
        ({}, True),
        pytest.param({"kind": "phi3"}, False, marks=pytest.mark.slow),
        pytest.param(QWEN_WITH_VISION, False, marks=pytest.mark.slow),
    ],
    ids=["llama", "phi3", "qwen3.5 with vision"],
)
def test_adapters_match_peft_mixed_in_one_batch(shape, as_gguf, tmp_path):
    base = models.save_tiny(tmp_path, **shape)
    references = {"base": base} | {name: adapt(base, tmp_path / name, **config) for name, config in ADAPTERS.items()}
    flags = [flag for name in ADAPTERS for flag in ("--lora", f"{name}={tmp_path / name}")]
    model = write_gguf(tmp_path, tmp_path / "a.gguf") if as_gguf else tmp_path
    with serving(model, "--alias", "base", "--quantization", "none", *flags) as client:

        def scores(name):
            return client.one(
                TEXT, model=name, prompt=TOKENS, max_tokens=30, logprobs=0, logit_bias=force(200)
            ).columns["token_logprobs"]

        alone = [scores(name) for name in references]
        assert together(*(lambda name=name: scores(name) for name in references)) == alone
        for got, reference in zip(alone, references.values(), strict=True):
            expected = models.log_softmax(models.reference_logits(reference, TOKENS + [200] * 29))[-30:, 200]
            assert got == pytest.approx(expected, abs=0.01)
        assert alone[0] != pytest.approx(alone[1], abs=0.05) and alone[0] != pytest.approx(alone[2], abs=0.05)
        assert [card["id"] for card in client.http.get("/v1/models").json()["data"]] == list(references)


@pytest.mark.parametrize(
    ("config", "message"), [({"use_dora": True}, "use_dora"), ({"target_modules": ["lm_head"]}, "lm_head")]
)
def test_an_adapter_that_cannot_be_applied_is_refused(config, message, tmp_path):
    adapt(models.save_tiny(tmp_path), tmp_path / "a", **config)
    with pytest.raises(SetupError, match=message):
        with_lora(build_graph(models.checkpoint(tmp_path)), read_lora("a", tmp_path / "a"), 1)


def test_models_load_on_use_and_unload_only_when_idle(tmp_path):
    models.save_tiny(tmp_path)
    tables = [
        f"[[models]]\nmodel = {json.dumps(str(tmp_path))}\nserved_model_name = '{name}'\ndefaults.max_tokens = {cap}\n"
        for name, cap in (("b", 2), ("c", 3))
    ]
    (tmp_path / "a.toml").write_text("max_loaded_models = 1\n" + "".join(tables))
    with serving(tmp_path, "--alias", "a", "--config", tmp_path / "a.toml") as client:

        def count(name, cap=...):
            return client.one(TEXT, model=name, prompt=[30], max_tokens=cap, ignore_eos=True).usage["completion_tokens"]

        assert client.log.read_text().count("Loaded") == 1
        assert together(lambda: count("a", 900), lambda: count("b"), lambda: count("c"), lambda: count("a", 5)) == [
            900,
            2,
            3,
            5,
        ]
        assert client.log.read_text().count("Unloading") >= 2
        assert client.post(TEXT, model=str(tmp_path)).status_code == 404
        assert count("b") == 2
