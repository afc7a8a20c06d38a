"""The architectures that the native backend runs: one file for each family, built from `layers.py`."""

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures import gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, smollm3
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph

FAMILIES: list[Family] = [module.FAMILY for module in (gemma3, llama, mistral, phi3, qwen2, qwen3, qwen3_moe, smollm3)]


def build_graph(model: Checkpoint) -> Graph:
    """Raises UnsupportedError if another backend might run the model, and SetupError if the model is broken."""
    model_type = str(model.config.get("model_type"))
    for family in FAMILIES:
        if model_type in family.model_types:
            return family.build(GraphBuilder(family.unwrap(model).with_config(family.defaults)))
    raise UnsupportedError(f"{model.name}: the architecture {model_type!r} is not supported by the native backend")
