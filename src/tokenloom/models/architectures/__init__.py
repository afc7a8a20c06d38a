"""The architectures that the native backend runs, by their `model_type`."""

from tokenloom.events import SetupError
from tokenloom.models.architectures import llama
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph

ARCHITECTURES = {"llama": llama.describe}


def describe(model: Checkpoint) -> Graph:
    kind = str(model.config.get("model_type"))
    if kind not in ARCHITECTURES:
        raise SetupError(f"{model.name}: the architecture {kind!r} is not supported; we run {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[kind](model)
