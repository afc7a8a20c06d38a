"""Finds the text model inside a larger one, such as a vision model."""

import re
from dataclasses import replace

from tokenloom.models.checkpoint import Checkpoint

# By the wrapper's model_type: the text model's, where its own config does not say.
_TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
# An inner config may leave out what equals transformers' default, which the config of a Llama by itself never does.
_LLAMA_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_ENCODERS = {"visual", "vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector"}
_ENCODERS |= {"vision_model", "vision_embedder", "connector"}


def is_in_encoder(name: str) -> bool:
    """Whether a tensor belongs to a part that only images or sound go through."""
    return not _ENCODERS.isdisjoint(name.split("."))


def plain_name(name: str) -> str:
    """A tensor's name as a text model by itself has it. Adapters are trained under either."""
    name = re.sub(r"^(model\.)?language_model\.(?=model\.|lm_head\.)", "", name)
    return re.sub(r"^((model\.)?language_model|model\.text_model|backbone)\.", "model.", name)


def text_model(model: Checkpoint) -> Checkpoint:
    """The other parts' tensors stay, unused."""
    model = model.renamed(plain_name)
    wrapper = str(model.config.get("model_type"))
    if wrapper not in _TEXT_MODELS:
        return model
    inner = model.config.get("text_config")
    if not isinstance(inner, dict):
        return model.with_config({}, {"model_type": _TEXT_MODELS[wrapper]})
    inner = _LLAMA_SIZES | inner if _TEXT_MODELS[wrapper] == "llama" else inner
    # Either config may be the one that ties the head, or may leave that to its default.
    is_tied = "lm_head.weight" not in model.tensors
    return replace(model, config={"model_type": _TEXT_MODELS[wrapper], **inner, "tie_word_embeddings": is_tied})
