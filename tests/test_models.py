"""Loading, and logits against transformers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import models
from support.gguf_files import write_gguf
from tokenloom import _kernels
from tokenloom.cli import main

TOKENS = np.random.default_rng(0).integers(0, 300, 300).tolist()
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 40, "sliding_window_pattern": 2}
CASES = {
    "f32": {},
    "sharded bf16": {"dtype": "bfloat16", "shard": "100KB"},
    "tied f16": {"dtype": "float16", "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 80, "num_key_value_heads": 6},
    "llama3 rope": {"rope_parameters": {**LLAMA3_ROPE, "rope_theta": 500.0, "original_max_position_embeddings": 64}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    "mistral": {"kind": "mistral", "sliding_window": 40},
    "qwen2": {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 24},
    "qwen3 yarn": {
        "kind": "qwen3",
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e4,
            "original_max_position_embeddings": 256,
        },
    },
    "qwen3_moe": {"kind": "qwen3_moe", **EXPERTS, "mlp_only_layers": [1]},
    "qwen3_moe, normalized": {
        "kind": "qwen3_moe",
        **EXPERTS,
        "norm_topk_prob": True,
        "use_sliding_window": True,
        "sliding_window": 40,
    },
    "smollm3": {"kind": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 40},
    "phi3": {"kind": "phi3", "sliding_window": 40, "partial_rotary_factor": 0.5},
    "phi3 longrope": {
        "kind": "phi3",
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 3, "long_factor": [4.0] * 6},
    },
    "gemma3": {"kind": "gemma3_text", **GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
# As GGUF files, which cannot say all that a config can.
GGUF_CASES = {
    "llama": {"attention_bias": True},
    "qwen2": {},
    "qwen3": {"head_dim": 24},
    "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 5},
    "phi3": {"sliding_window": 40},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "num_hidden_layers": 7},
    "mistral": {"sliding_window": None},
}


@pytest.mark.parametrize("case", CASES)
def test_tiny_models_match_transformers_on_every_instruction_set(case, tmp_path):
    expected = models.reference_logits(models.save_tiny(tmp_path, **CASES[case]), TOKENS)
    for name in _kernels.instruction_sets():
        assert close(models.logits_of(models.native(tmp_path, instruction_set=name), TOKENS, 77), expected, case)


@pytest.mark.parametrize("window", [None, 300])
def test_a_long_sequence_matches_transformers_on_any_threads(window, tmp_path):
    """Five segments of attention, of which the window skips up to three."""
    tokens = np.random.default_rng(1).integers(0, 300, 1200).tolist()
    reference = models.save_tiny(tmp_path, "mistral", sliding_window=window, max_position_embeddings=2048)
    one, many = (
        models.logits_of(models.native(tmp_path, threads=n), tokens, chunk) for n, chunk in ((1, 1200), (17, 333))
    )
    assert close(one, models.reference_logits(reference, tokens)) and np.array_equal(one, many)


def close(got, expected, kind=""):
    # Further on, two experts tie to within the cache's precision, and either choice is right.
    rows = 160 if "moe" in kind else None
    return np.abs(got - expected)[:rows].max() < 0.01


@pytest.mark.parametrize("kind", GGUF_CASES)
def test_tiny_gguf_files_match_transformers(kind, tmp_path):
    reference = models.save_tiny(tmp_path, kind, **GGUF_CASES[kind])
    path = write_gguf(tmp_path, tmp_path / "tiny.gguf", split=kind == "qwen2")
    assert close(models.logits_of(models.native(path), TOKENS), models.reference_logits(reference, TOKENS), kind)


def test_gemma3_with_a_vision_tower_runs_its_text_model(tmp_path):
    expected = models.reference_logits(models.save_tiny(tmp_path, "gemma3_text", **GEMMA), TOKENS)
    weights = {f"language_model.{name}": value for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"vision_tower.weight": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    assert close(models.logits_of(models.native(tmp_path), TOKENS), expected)


@pytest.fixture(scope="module")
def prose(tokenizer):
    tokens = tokenizer.encode(models.PROSE)[:300]
    return tokens, models.reference_logits(models.reference(models.SMALL), tokens)


def test_a_real_models_unquantized_logits_match_transformers(request):
    name = request.config.getoption("--real-model")
    tokens = models.tokenizer_of(name).encode(models.PROSE)[:300]
    expected = models.reference_logits(models.reference(name), tokens)
    got = models.logits_of(models.native(name), tokens)
    assert np.abs(got - expected).max() < 0.1 and models.mean_kl(expected, got) < 1e-5


@pytest.mark.parametrize(("quantization", "bound"), [("q8_0", 0.006), ("q4_k", 0.04), ("q4_0", 0.25)])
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
    "git lfs pull": overwrite("model.safetensors", lambda data: b"version https://git-lfs"),
    "quantized with mlx": configure(quantization={"bits": 4}, quantization_config={"bits": 4}),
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
    "model.layers.2": configure(num_hidden_layers=2),
    "final_logit_softcapping": configure(final_logit_softcapping=30.0),
    "quantized with hqq": configure(quantization_config={"quant_method": "hqq"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_model_gives_one_clear_line(message, good, tmp_path, capsys):
    folder = shutil.copytree(good, tmp_path / "model")
    DAMAGE[message](folder)
    assert main(["serve", str(folder), "--port", "0", "--backend", "native", "--log-level", "error"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_model_too_large_for_memory_is_refused(good, monkeypatch, capsys):
    monkeypatch.setattr("tokenloom.backends.machine.free_memory", lambda mapped: 1 << 20)
    assert main(["serve", str(good), "--port", "0"]) == 1
    assert "GB of memory" in capsys.readouterr().err


@pytest.mark.parametrize(("window", "slides"), [(1023, True), (1024, False)])
def test_a_window_as_long_as_the_context_is_a_full_cache(window, slides, tmp_path):
    models.save_tiny(tmp_path, "phi3", sliding_window=window)
    assert models.native(tmp_path).traits.cache.needs_checkpoints == slides
