"""Loading, and logits against transformers."""

import json
import shutil

import numpy as np
import pytest

from support import models
from tokenloom import _kernels
from tokenloom.cli import main

TOKENS = np.random.default_rng(0).integers(0, 300, 300).tolist()
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "f32": {},
    "sharded bf16": {"dtype": "bfloat16", "shard": "100KB"},
    "tied f16": {"dtype": "float16", "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 80, "num_key_value_heads": 6},
    "llama3 rope": {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500.0, "original_max_position_embeddings": 64}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
}


@pytest.mark.parametrize("case", CASES)
def test_tiny_models_match_transformers_on_every_instruction_set(case, tmp_path):
    expected = models.reference_logits(models.save_tiny(tmp_path, **CASES[case]), TOKENS)
    for name in _kernels.instruction_sets():
        assert np.abs(models.logits_of(models.native(tmp_path, instruction_set=name), TOKENS) - expected).max() < 0.01


@pytest.fixture(scope="module")
def prose(tokenizer):
    tokens = tokenizer.encode(models.PROSE)[:300]
    return tokens, models.reference_logits(models.reference(models.SMALL), tokens)


def test_unquantized_logits_match_transformers(prose):
    got = models.logits_of(models.native(models.SMALL), prose[0])
    assert np.abs(got - prose[1]).max() < 0.1 and models.mean_kl(prose[1], got) < 1e-5


@pytest.mark.parametrize(("quantization", "bound"), [("q8_0", 0.006), ("q4_0", 0.25)])
def test_quantized_logits_stay_close(prose, quantization, bound):
    assert (
        1e-5 < models.mean_kl(prose[1], models.logits_of(models.native(models.SMALL, quantization), prose[0])) < bound
    )


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    models.save_tiny(folder)
    return folder


def configure(**changes):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def overwrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


DAMAGE = {
    "truncated or corrupt": overwrite("model.safetensors", lambda data: data[:-100]),
    "corrupt": overwrite("model.safetensors", lambda data: b"\xff" * 8 + data[8:]),
    "no safetensors": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": overwrite("config.json", lambda data: data[:-9]),
    "tokenizer cannot be read": overwrite("tokenizer.json", lambda data: data[:999]),
    "no such file": shutil.rmtree,
    "'mamba' is not supported": configure(model_type="mamba"),
    "hidden_act='relu'": configure(hidden_act="relu"),
    "rope_type='dynamic'": configure(rope_parameters={"rope_type": "dynamic", "factor": 2}),
    "does not match its config": configure(intermediate_size=7),
    "has no tensor model.layers.3": configure(num_hidden_layers=10**9),
    "hidden_size in the config": configure(hidden_size="wide"),
    "quantized with awq": configure(quantization_config={"quant_method": "awq"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_model_gives_one_clear_line(message, good, tmp_path, capsys):
    folder = shutil.copytree(good, tmp_path / "model")
    DAMAGE[message](folder)
    assert main(["serve", str(folder), "--port", "0", "--backend", "native", "--log-level", "error"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_model_too_large_for_memory_is_refused(good, monkeypatch, capsys):
    monkeypatch.setattr("tokenloom.backends.machine.free_memory", lambda: 1 << 20)
    assert main(["serve", str(good), "--port", "0"]) == 1
    assert "GB of memory" in capsys.readouterr().err
