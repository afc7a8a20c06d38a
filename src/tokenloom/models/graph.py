"""An architecture as a list of operations on named buffers. Each buffer has one row for each token in a step.

A buffer's name means nothing to the backend. An operation replaces what is in its `out`, and changes its `target`.
"""

from dataclasses import dataclass

from tokenloom.models.checkpoint import Tensor


@dataclass(frozen=True)
class Embedding:
    """Looks each token up in a table."""

    out: str
    table: Tensor


@dataclass(frozen=True)
class RMSNorm:
    """RMS norm: of each head, if the weight is as long as one. `offset` is added to the weight."""

    out: str
    source: str
    weight: Tensor
    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True)
class Linear:
    """Each target buffer gets, or with `accumulate` gains, the source times its matrix."""

    targets: dict[str, Tensor]
    source: str
    accumulate: bool = False


@dataclass(frozen=True)
class AddBias:
    """Adds one vector to every row."""

    target: str
    bias: Tensor


@dataclass(frozen=True)
class RoPE:
    """In each head, dimension i and dimension i + len(frequencies) turn by the position times frequency i."""

    target: str
    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    """Stores each row's key and value in this layer's KV cache, then attends to all that the row may see there.

    It is causal. Query heads share KV heads in equal groups, and `scale` multiplies the scores before the softmax.
    """

    out: str
    queries: str
    keys: str
    values: str
    layer: int
    scale: float
    window: int = 0  # positions that a row sees, its own included; 0 for all


@dataclass(frozen=True)
class GLU:
    """SiLU, or GELU in its tanh form, of the gate; times up."""

    out: str
    gate: str
    up: str
    gelu: bool = False


@dataclass(frozen=True)
class Add:
    """The target gains the source."""

    target: str
    source: str


@dataclass(frozen=True)
class Scale:
    """Multiplies the target by a constant."""

    target: str
    factor: float


@dataclass(frozen=True)
class MoE:
    """The target gets, or with `accumulate` gains, the outputs of each row's `active` best experts.

    They are weighted by the softmax of the router's scores: over the active ones alone, with `normalize`.
    """

    target: str
    source: str
    router: Tensor
    experts: list[tuple[Tensor, Tensor, Tensor]]  # gate, up and down
    active: int
    normalize: bool
    accumulate: bool


@dataclass(frozen=True)
class LoRA:
    """In the rows that use this adapter, the target gains the source times `down` times `up`."""

    target: str
    source: str
    down: Tensor
    up: Tensor
    lora_id: int


@dataclass(frozen=True)
class KeepWanted:
    """Drops the rows whose logits nobody wants. Lowering places it; no architecture does."""

    buffers: tuple[str, ...]


Operation = Embedding | RMSNorm | Linear | AddBias | RoPE | Attention | GLU | Add | Scale | MoE | LoRA | KeepWanted


@dataclass(frozen=True)
class Graph:
    """A whole model. The operations run in order, once in each step, and start with one Embedding."""

    operations: list[Operation]
    result: str  # the buffer that `head` turns into logits
    head: Tensor
    layers: int
    kv_heads: int
    head_size: int
    context: int  # the most positions that it is meant for
