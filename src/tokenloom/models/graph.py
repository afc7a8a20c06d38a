"""An architecture as a list of operations on named buffers. Each buffer has one row for each token in a step."""

from dataclasses import dataclass

from tokenloom.models.checkpoint import Tensor


@dataclass(frozen=True)
class Embed:
    out: str
    table: Tensor


@dataclass(frozen=True)
class Norm:
    """RMS norm."""

    out: str
    source: str
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Project:
    """Each target buffer gets, or with `accumulate` gains, the source times its matrix."""

    targets: dict[str, Tensor]
    source: str
    accumulate: bool = False


@dataclass(frozen=True)
class AddBias:
    target: str
    bias: Tensor


@dataclass(frozen=True)
class Rotate:
    """In each head, dimension i and dimension i + len(frequencies) turn by the position times frequency i."""

    target: str
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Attend:
    out: str
    queries: str
    keys: str
    values: str
    layer: int
    scale: float
    window: int = 0  # positions that a row sees, its own included; 0 for all


@dataclass(frozen=True)
class Gate:
    """silu(gate) * up."""

    out: str
    gate: str
    up: str


@dataclass(frozen=True)
class KeepWanted:
    """Drops the rows whose logits nobody wants. It comes once, after the last use of positions."""

    buffers: tuple[str, ...]


Operation = Embed | Norm | Project | AddBias | Rotate | Attend | Gate | KeepWanted


@dataclass(frozen=True)
class Graph:
    operations: list[Operation]
    result: str  # the buffer that `head` turns into logits
    head: Tensor
    layers: int
    kv_heads: int
    head_size: int
    context: int
