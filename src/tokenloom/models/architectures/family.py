"""What each file in this package declares about its family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph


@dataclass(frozen=True)
class GgufNames:
    """How a family's GGUF files differ from the usual ones, which `gguf/naming.py` describes."""

    architecture: str  # the file's general.architecture
    layer_tensors: Mapping[str, str] = field(default_factory=dict)  # from a name in `blk.N` to one in `model.layers.N`
    interleaves_rope: bool = False  # the converter has put the two dimensions that rotate together side by side
    implied_config: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda config: {}  # what the file leaves unsaid


@dataclass(frozen=True)
class Family:
    """One architecture. `build` raises UnsupportedError for what it would compute wrongly, and reads no weights."""

    model_types: tuple[str, ...]  # as config.json names it
    build: Callable[[GraphBuilder], Graph]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', where they differ from Llama's
    gguf: GgufNames | None = None
    unwrap: Callable[[Checkpoint], Checkpoint] = lambda model: model  # finds the text model inside a larger one
