"""The architectures that the native backend runs, by their `model_type`."""

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures.gemma3 import Gemma3
from tokenloom.models.architectures.llama import Llama
from tokenloom.models.architectures.mistral import Mistral
from tokenloom.models.architectures.phi3 import Phi3
from tokenloom.models.architectures.qwen2 import Qwen2
from tokenloom.models.architectures.qwen3 import Qwen3
from tokenloom.models.architectures.qwen3_moe import Qwen3Moe
from tokenloom.models.architectures.smollm3 import SmolLM3
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph

ARCHITECTURES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
    "phi3": Phi3,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3,
}


def describe(model: Checkpoint) -> Graph:
    kind = str(model.config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise UnsupportedError(f"{model.name}: the architecture {kind!r} is not supported by the native backend")
    return ARCHITECTURES[kind](model).graph()
