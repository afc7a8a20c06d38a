"""The architectures that the native backend runs: one file for each family, built from the parts in `layers/`."""

from dataclasses import replace

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures import (
    gemma3,
    gemma4,
    glm4_moe_lite,
    gpt_oss,
    granite_hybrid,
    lfm2,
    lfm3,
    llama,
    ministral3,
    mistral,
    nemotron_h,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import Family
from tokenloom.models.architectures.mtp import build_mtp
from tokenloom.models.architectures.particular_settings import refuse_unimplemented
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph
from tokenloom.models.wrappers import text_model

FAMILIES: list[Family] = [
    gemma3.FAMILY,
    gemma4.FAMILY,
    glm4_moe_lite.FAMILY,
    gpt_oss.FAMILY,
    granite_hybrid.FAMILY,
    lfm2.FAMILY,
    lfm3.FAMILY,
    llama.FAMILY,
    ministral3.FAMILY,
    mistral.FAMILY,
    nemotron_h.FAMILY,
    phi3.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_5.FAMILY,
    qwen3_moe.FAMILY,
    smollm3.FAMILY,
]


def build_graph(model: Checkpoint) -> Graph:
    """Raises UnsupportedError if another backend might run the model, and SetupError if the model is broken."""
    family, model = _recognize(model)
    return family.build(GraphBuilder(model))


def with_mtp(graph: Graph, model: Checkpoint) -> Graph:
    """The graph with this checkpoint's MTP head, if it has one. That may be a file of its own."""
    family, model = _recognize(model)
    return replace(graph, mtp=build_mtp(model, family.mtp, graph)) if family.mtp else graph


def is_only_mtp(model: Checkpoint) -> bool:
    """Whether it is the kind of file that llama.cpp's converter writes with --mtp."""
    has_head = any(name.endswith(".eh_proj.weight") for name in model.tensors)
    return has_head and not any(".layers.0." in name for name in model.tensors)


def _recognize(model: Checkpoint) -> tuple[Family, Checkpoint]:
    """Its family, and the checkpoint as that family's `build` wants it."""
    model = text_model(model)
    model_type = str(model.config.get("model_type"))
    family = next((family for family in FAMILIES if model_type in family.model_types), None)
    if family is None:
        raise UnsupportedError(f"{model.name}: the architecture {model_type!r} is not supported by the native backend")
    refuse_unimplemented(model, family.implements)
    if model.is_gguf and family.gguf is not None:
        model = family.gguf.complete(model).with_config({"rope_theta": 1e4})  # libllama's default, for every family
    else:
        model = family.normalize(model)
    return family, model.with_config(family.defaults)
