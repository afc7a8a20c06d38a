"""What each file in this package declares about its family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph

Rewrite = Callable[[Checkpoint], Checkpoint]


@dataclass(frozen=True)
class GgufNames:
    """How a family's GGUF files differ from the usual ones, which `gguf/naming.py` describes."""

    architectures: tuple[str, ...]  # the file's general.architecture
    # From a module's or a tensor's name in `blk.N` to one in `model.layers.N`; and the same outside the layers.
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    outer_tensors: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)  # from a key of the file to one of the config
    interleaves_rope: bool = False  # the converter has put the two dimensions that rotate together side by side
    complete: Rewrite = lambda model: model  # adds to the config what the file leaves unsaid, or says otherwise


@dataclass(frozen=True)
class MtpLayer:
    """What is particular to a family's head for multi-token prediction. `mtp.py` has the rest."""

    build: Callable[[GraphBuilder, int], None]  # adds the layer of this number, which works on "residual"
    rename: Callable[[str, int], str] = lambda name, layer: name  # a tensor of the head, to be one of that layer
    norm_offset: Callable[[Checkpoint], float] = lambda model: 0.0


@dataclass(frozen=True)
class Family:
    """One architecture. `build` raises UnsupportedError for what it would compute wrongly, and reads no weights."""

    model_types: tuple[str, ...]  # as config.json names it
    build: Callable[[GraphBuilder], Graph]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', where they differ from Llama's
    implements: tuple[str, ...] = ()  # of the settings in `particular_settings.py`
    gguf: GgufNames | None = None
    mtp: MtpLayer | None = None
    normalize: Rewrite = lambda model: model  # turns the other spellings of published repositories into one
