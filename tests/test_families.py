"""Hybrid, sliding and latent families against transformers: from safetensors, and as llama.cpp converts them."""

import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import families, models
from support.families import FAMILIES, TOKENS, as_published, assert_close, edit_config
from support.ollama import DIALECTS, as_ollama_writes
from tokenloom import _kernels
from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.backends.protocol import Capacity
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures import build_graph
from tokenloom.models.gguf.container import read_parts

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = {"model_type": "mistral3", "image_token_index": 999, "vision_config": VISION | {"model_type": "pixtral"}}
VARIANTS = {
    "qwen3.5 with vision": families.QWEN_WITH_VISION,
    "gemma4 with vision": families.GEMMA_E2B | {"wrapper": {"model_type": "gemma4", "vision_config": VISION}},
    "ministral3 with vision": families.MINISTRAL | {"wrapper": PIXTRAL},
    "mistral small 3": {"kind": "mistral", "sliding_window": None, "wrapper": PIXTRAL | {"tie_word_embeddings": False}},
    "qwen3.5 in bf16, with biases": families.QWEN
    | {"dtype": "bfloat16", "attention_bias": True, "linear_conv_kernel_dim": 2},
    "gpt-oss with a low limit": families.GPT_OSS | {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, "dtype": "bfloat16"},
    "lfm2 with biases": FAMILIES["lfm2"] | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm3 without gates or extra norms": FAMILIES["lfm3"] | {"use_attention_gate": False, "use_sandwich_norm": False},
    "granite with rope, biases and step limits": families.GRANITE
    | {"position_embedding_type": "rope", "mamba_proj_bias": True, "time_step_limit": (1.1, 1.5)},
    "granite with no attention": families.GRANITE | {"layer_types": ["linear_attention"] * 3},
    "plain granite": {"kind": "granite", **families.GRANITE_MULTIPLIERS},
    "plain granite moe": {"kind": "granitemoe", "num_local_experts": 5, **families.GRANITE_MULTIPLIERS},
    "nemotron with wide experts": FAMILIES["nemotron moe"] | {"moe_latent_size": None, "norm_topk_prob": False},
    "glm with plain queries and yarn": families.GLM
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_shared_experts": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 256,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    },
}


def tolerance_of(family):
    return 0.04 if "mxfp4" in family else 0.002  # quantized weights take 8-bit inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_with_the_same_bits_on_every_instruction_set(family, tiny_family):
    folder, expected = tiny_family(family)
    first, *others = (
        models.logits_of(models.native(folder, instruction_set=name), TOKENS, 77)
        for name in _kernels.instruction_sets()
    )
    assert_close(first, expected, tolerance_of(family))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_it_stays_close_and_has_the_same_bits_in_any_chunks_on_any_threads(family, tiny_family):
    folder, expected = tiny_family(family)
    whole = models.logits_of(models.native(folder, "q8_0", threads=1), TOKENS)
    assert_close(whole, expected, 0.16)  # random models are touchy: with such weights, transformers strays by 0.11
    backend = models.native(folder, "q8_0", threads=3)
    assert np.array_equal(models.logits_of(backend, TOKENS, 101), whole)
    assert np.array_equal(models.logits_of(backend, TOKENS[:90], 1), whole[:90])


@pytest.mark.parametrize("variant", VARIANTS)
def test_wrappers_and_rarer_settings_match_transformers(variant, tmp_path):
    expected = models.reference_logits(models.save_tiny(tmp_path, **VARIANTS[variant]), TOKENS)
    assert_close(models.logits_of(models.native(tmp_path), TOKENS), expected)


def published_copy(family, folder, target):
    """With tensors that repositories have and transformers passes over: an MTP layer, and unused keys."""
    shutil.copytree(folder, target)
    edit_config(target, lambda config: as_published(family, config))
    weights = load_file(target / "model.safetensors")
    if family == "glm":
        weights |= {name.replace(".2.", ".3.", 1): value for name, value in weights.items() if ".layers.2." in name}
    if family == "gemma4 e2b":
        weights["model.layers.4.self_attn.k_proj.weight"] = weights["model.layers.0.self_attn.k_proj.weight"]
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize("family", ["gemma4 e2b", "gemma4 moe", "granite", "nemotron", "lfm2", "glm"])
def test_the_published_spelling_gives_the_same_logits(family, tiny_family, tmp_path):
    folder, _ = tiny_family(family)
    published = published_copy(family, folder, tmp_path / "published")
    assert np.array_equal(*(models.logits_of(models.native(each), TOKENS[:99]) for each in (folder, published)))


@pytest.fixture(scope="module")
def converted(tiny_family, tmp_path_factory):
    """Each family's GGUF file. `make test-extras` fetches llama.cpp's source. That does not know LFM3."""
    root = tmp_path_factory.mktemp("converted")
    folders = {name: published_copy(name, tiny_family(name)[0], root / name) for name in FAMILIES if name != "lfm3"}
    edit_config(
        folders["gemma4 12b"],
        lambda config: config | {"architectures": ["Gemma4ForCausalLM"], "moe_intermediate_size": 1},
    )
    script = Path(__file__).parent / "support/convert.py"
    done = subprocess.run(
        [sys.executable, script, os.environ["LLAMA_CPP_SOURCE"], "f32", *folders.values()], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return {name: folder / "model-f32.gguf" for name, folder in folders.items()}


@pytest.mark.extras
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "lfm3"])
def test_a_converted_family_matches_transformers(family, converted, tiny_family):
    got = models.logits_of(models.native(converted[family]), TOKENS)
    assert_close(got, tiny_family(family)[1], tolerance_of(family))


@pytest.mark.extras
@pytest.mark.parametrize("family", DIALECTS)
def test_a_family_in_ollamas_dialect_gives_the_same_logits(family, converted, monkeypatch):
    expected = models.logits_of(models.native(converted[family]), TOKENS[:99])
    monkeypatch.setattr("tokenloom.models.gguf.read_parts", lambda files: as_ollama_writes(family, *read_parts(files)))
    assert np.array_equal(models.logits_of(models.native(converted[family]), TOKENS[:99]), expected)
    assert not models.checkpoint(converted[family]).foreign_tokenizer


@pytest.mark.extras
def test_libllamas_cache_is_priced_by_the_layers_that_have_one(converted):
    from tokenloom.backends.llamacpp import LlamaCppBackend

    model = models.checkpoint(converted["granite"])
    heads = model.config["num_key_value_heads"]
    assert heads[0] == 0
    with closing(LlamaCppBackend(model, Capacity(256, 1), 1, 0)) as backend:
        positions = backend.traits.context * backend.traits.cache.full.count
        assert backend.traits.reserved_bytes == positions * sum(heads) * model.config["head_dim"] * 4


def test_mxfp4_keeps_its_size(tiny_family):
    stored, plain = (build_graph(models.checkpoint(tiny_family(name)[0])) for name in ("gpt-oss mxfp4", "gpt-oss"))
    experts = {tensor: kind for tensor, kind in choose_formats(stored, "q8_0").items() if kind == "MXFP4"}
    assert packed_bytes(experts) == pytest.approx(3 * 5 * 3 * 96 * 160 * 17 // 32, 0.02)
    assert packed_bytes(choose_formats(plain, "q8_0")) < packed_bytes(choose_formats(plain, "none")) / 3


@pytest.mark.parametrize(
    ("family", "change", "error"),
    [
        ("qwen3.5", {"attn_output_gate": False}, UnsupportedError),
        ("qwen3.5", {"final_logit_softcapping": 30.0}, UnsupportedError),
        ("qwen3.5", {"layer_types": ["indexed_attention"] * 5}, UnsupportedError),
        ("qwen3.5 moe", {"routed_scaling_factor": 2.5}, UnsupportedError),
        ("qwen3.5 moe", {"scoring_func": "sigmoid"}, UnsupportedError),
        ("qwen3.5", {"head_dim": 10**9}, SetupError),
        ("gpt-oss", {"rope_theta": 1, "rope_parameters": {"rope_type": "yarn"}}, SetupError),
        ("gemma4 e2b", {"use_bidirectional_attention": "all"}, UnsupportedError),
        ("gemma4 e2b", {"per_layer_config": {"2": {"sliding_window": 4}}}, UnsupportedError),
        ("gemma4 e2b", {"per_layer_config": [1]}, SetupError),
        ("gemma4 moe", {"hidden_activation": "gelu"}, UnsupportedError),
        ("lfm2", {"residual_multiplier": 0.5}, UnsupportedError),
        ("granite", {"position_embedding_type": "alibi"}, UnsupportedError),
        ("granite", {"residual_multiplier": 1e39}, SetupError),
        ("granite", {"time_step_limit": [1]}, SetupError),
        ("nemotron", {"mlp_hidden_act": "gelu"}, UnsupportedError),
        ("nemotron", {"sliding_window": 8}, UnsupportedError),
        ("glm", {"topk_method": "greedy"}, UnsupportedError),
        ("glm", {"kv_lora_rank": "wide"}, SetupError),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, change, error, tiny_family):
    model = models.checkpoint(tiny_family(family)[0]).with_config({}, change)
    with pytest.raises(error, match=next(iter(change))):
        build_graph(model)
