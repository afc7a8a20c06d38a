"""The vision towers that the native backend runs: one file for each family."""

from dataclasses import replace
from pathlib import Path

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.vision.gemma3 import Gemma3
from tokenloom.models.vision.gemma4 import Gemma4, Gemma4Unified
from tokenloom.models.vision.idefics3 import Idefics3
from tokenloom.models.vision.model import VisionModel
from tokenloom.models.vision.qwen3_5 import Qwen35
from tokenloom.models.vision.sources import read_mmproj, tower_in_folder
from tokenloom.models.wrappers import text_model

FAMILIES: tuple[type[VisionModel], ...] = (Gemma3, Gemma4, Gemma4Unified, Idefics3, Qwen35)


def closing_tokens(model: Checkpoint) -> set[str]:
    """Of the families that have this text model. If its vocabulary has none of them, it cannot see."""
    kind = text_model(model).config.get("model_type")
    return {family.closing_token for family in FAMILIES if kind in family.text_types}


def build_vision(model: Checkpoint, mmproj: Path | None) -> tuple[VisionModel, Checkpoint]:
    """The model's own tower, or that of an mmproj file; and where it is stored. It raises unless the two fit."""
    text = text_model(model)
    source = read_mmproj(mmproj) if mmproj else model
    kind = source.config.get("model_type")
    family = next((each for each in FAMILIES if kind in (each.projector_types if mmproj else each.model_types)), None)
    if family is None:
        raise UnsupportedError(f"{source.name}: a vision tower of the type {kind!r} is not supported")
    if text.config.get("model_type") not in family.text_types:
        raise SetupError(f"{source.name}: a vision tower of the type {kind!r} does not go with this text model")
    source = source if mmproj else tower_in_folder(model, family.tensor_names)
    return family(source, text, text.count("hidden_size")), source


def with_images(graph: ops.Graph, vision: VisionModel) -> ops.Graph:
    """The text model's graph, able to take images. Text gets the same bits from it as before."""
    operations: list[ops.Operation] = []
    for op in graph.operations:
        if isinstance(op, ops.StoreKV | ops.Attention):
            op = replace(op, cache=replace(op.cache, is_bidirectional=vision.sees_ahead(op.cache)))
        elif isinstance(op, ops.RoPE):
            op = replace(op, axes=vision.rope_axes(len(op.frequencies)))
        operations.append(op)
    embedding = operations[0]
    assert isinstance(embedding, ops.Embedding), "every architecture begins so"
    is_scaled = isinstance(operations[1], ops.Scale)  # as in Gemma, whose tower's rows are in scale already
    operations.insert(1 + is_scaled, ops.ImageRows(embedding.out))
    return replace(graph, operations=operations)
