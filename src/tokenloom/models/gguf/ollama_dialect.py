"""Ollama's converter writes GGUF files that differ from llama.cpp's. This restates them in llama.cpp's terms.

What is left over that would change the arithmetic is refused later, as an unknown key or tensor.
"""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor

log = logging.getLogger(__name__)

_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # for images, sound and drafts, in the same file
_NO_SPLIT = (None, "", "default")
# Gemma 3 has no role for a system prompt, which opens the first turn.
_GEMMA3_TEMPLATE = """
{{- bos_token }}
{%- set has_system = messages and messages[0].role == "system" %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role not in ("user", "assistant") %}
        {{- raise_exception("Gemma 3 has only turns of the user and of the model") }}
    {%- endif %}
    {{- "<start_of_turn>" + ("user" if message.role == "user" else "model") + "\\n" }}
    {%- if loop.first and has_system %}
        {{- messages[0].content + "\\n\\n" }}
    {%- endif %}
    {{- (message.content | trim) + "<end_of_turn>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<start_of_turn>model\\n" }}
{%- endif %}"""


class _File:
    """A header that is being rewritten. `own` has the architecture's keys, without its name."""

    def __init__(self, name: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.name = name
        self.architecture = str(metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self.own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.rest = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
        self.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_OTHER_MODELS)}
        self.has_other_models = len(self.tensors) < len(tensors)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        self.own = {names.get(key, key): value for key, value in self.own.items()}

    def drop_keys(self, *keys: str) -> None:
        self.own = {key: value for key, value in self.own.items() if key not in keys}

    def rename_tensors(self, pattern: str, replacement: str) -> None:
        self.tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in self.tensors.items()}

    def name_split(self, split: str) -> None:
        """How text is split before BPE, which the converter leaves as "default" where it does not know it."""
        if self.rest.get("tokenizer.ggml.pre") in _NO_SPLIT:
            self.rest["tokenizer.ggml.pre"] = split


def restate(
    name: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file of llama.cpp's comes back as it was."""
    file = _File(name, metadata, tensors)
    if file.architecture in _FAMILIES:
        _FAMILIES[file.architecture](file)
    own = {f"{file.architecture}.{key}": value for key, value in file.own.items()}
    return {**file.rest, **own, "general.architecture": file.architecture}, file.tensors


def _llama(file: _File) -> None:
    tokens = file.rest.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]:  # Llama 3
        file.name_split("llama-bpe")


def _gemma3(file: _File) -> None:
    """The family itself supplies the base and the stretch of its positions, where a file lacks them."""
    is_ollamas = file.has_other_models or "rope.global.freq_base" in file.own
    file.rename_keys({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    if not is_ollamas and "attention.layer_norm_rms_epsilon" in file.own:
        return
    file.own.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    file.drop_keys("final_logit_softcapping")  # the first files have Gemma 2's, which Gemma 3 was not trained with
    table = file.tensors.get("token_embd.weight")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        if table is not None and isinstance(file.rest.get(key), list):
            file.rest[key] = file.rest[key][: table.shape[0]]  # those beyond stand for images
    if "tokenizer.chat_template" not in file.rest:
        log.warning("%s has no chat template, so Gemma 3's usual one is used", file.name)
        file.rest["tokenizer.chat_template"] = _GEMMA3_TEMPLATE


def _gemma4(file: _File) -> None:
    if file.rest.get("tokenizer.ggml.model") == "llama" and file.rest.get("tokenizer.ggml.merges"):
        file.rest["tokenizer.ggml.model"] = "gemma4"
    file.rename_tensors(r"\.ffn_gate_inp\.per_expert_scale$", ".ffn_down_exps.scale")


def _gpt_oss(file: _File) -> None:
    if any(".ffn_gate_up_exps." in name for name in file.tensors):
        raise SetupError(f"{file.name} is in an early layout of Ollama's for gpt-oss; `ollama pull` gets a newer one")
    file.architecture = "gpt-oss"
    file.own.setdefault("rope.scaling.type", "yarn")
    file.own["rope.scaling.original_context_length"] = file.own.get("rope.scaling.original_context_length") or 4096
    file.rest["tokenizer.ggml.pre"] = "gpt-4o"
    file.rename_tensors(r"\.attn_out\.", ".attn_output.")
    file.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename_tensors(r"\.ffn_norm\.", ".post_attention_norm.")


def _qwen3_5(file: _File) -> None:
    counts = file.own.get("attention.head_count_kv")
    if isinstance(counts, list) and counts and all(type(count) is int for count in counts):
        file.own["attention.head_count_kv"] = max(counts)
        file.own.setdefault("attention.recurrent_layers", [count == 0 for count in counts])
    if file.own.pop("ssm.v_head_reordered", True) is not True:
        raise SetupError(f"{file.name} has its value heads in an order that is not supported")
    file.drop_keys("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved")  # text has one position
    file.rename_keys({"norm_top_k_prob": "expert_weights_norm"})
    file.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")


def _lfm2(file: _File) -> None:
    if "output_norm.weight" in file.tensors:
        file.rest["tokenizer.ggml.pre"] = "lfm2"
        if gate := file.tensors.get("blk.0.ffn_gate.weight"):
            file.own["feed_forward_length"] = gate.shape[0]  # the key has the size before the model adjusts it


def _mistral3(file: _File) -> None:
    file.rename_keys(
        {
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        }
    )
    file.drop_keys("image_token_index", "spatial_merge_size")
    for key, neutral in (("rope.scaling.mscale", (1,)), ("rope.scaling.type", ("", "default"))):
        if file.own.get(key) in neutral:
            file.drop_keys(key)
    file.name_split("tekken")


def _glm4_moe_lite(file: _File) -> None:
    """Its sizes are those of a head, where llama.cpp's are those of the latent cache; and the other way round."""
    file.architecture = "deepseek2"
    file.own["attention.head_count_kv"] = 1
    file.own["attention.key_length_mla"] = file.own.get("attention.key_length")
    file.own["attention.value_length_mla"] = file.own.get("attention.value_length")
    file.rest["tokenizer.ggml.pre"] = "glm4"


def _nemotron_h(file: _File) -> None:
    file.architecture = "nemotron_h_moe" if file.own.get("expert_count") else "nemotron_h"
    file.rename_tensors(r"\.ffn_latent_in\.", ".ffn_latent_down.")
    file.rename_tensors(r"\.ffn_latent_out\.", ".ffn_latent_up.")
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_latent_down.weight"):
            file.own.setdefault("moe_latent_size", tensor.shape[0])


_FAMILIES: dict[str, Callable[[_File], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moelite": _glm4_moe_lite,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "nemotron_h_moe": _nemotron_h,
    "nemotron_h_omni": _nemotron_h,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
}
