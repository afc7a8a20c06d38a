"""An architecture as a list of operations on named buffers. Each buffer has one row for each token in a step.

A buffer's name means nothing to the backend. An operation replaces what is in its `out`, and changes its `target`.
"""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.models.checkpoint import Tensor


@dataclass(frozen=True)
class Embedding:
    """Looks each token up in a table."""

    out: str
    table: Tensor


@dataclass(frozen=True)
class GivenRows:
    """Rows that come with the step, as an MTP head gets the model's hidden states and a vision tower its pixels."""

    out: str
    width: int


@dataclass(frozen=True)
class ImageRows:
    """The rows that stand for an image become what the vision tower has made of it. The others stay."""

    target: str


@dataclass(frozen=True)
class LayerNorm:
    """Gives each row a mean of 0 and a variance of 1, and then applies the weight and the bias."""

    out: str
    source: str
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class Clamp:
    """Each bound is a tensor of one value."""

    out: str
    source: str
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class RMSNorm:
    """Normalizes each `group` of columns apart, such as a head; 0 is the whole row.

    The result is multiplied by `scale * (weight + offset)`. The weight is as long as a group or as the row, or is 1.
    """

    out: str
    source: str
    weight: Tensor | None
    epsilon: float
    offset: float = 0.0
    group: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """Each target buffer gets, or with `accumulate` gains, the source times its matrix."""

    targets: dict[str, Tensor]
    source: str
    accumulate: bool = False
    exact: bool = False  # its matrices are never quantized: a small error in a router picks another expert
    norm: RMSNorm | None = None  # applied to the source first. Lowering folds it in; no architecture does.


@dataclass(frozen=True)
class HeadLinear:
    """Each head's part of the source times that head's own matrix."""

    out: str
    source: str
    matrices: list[Tensor]


@dataclass(frozen=True)
class AddBias:
    """Adds one vector to every row."""

    target: str
    bias: Tensor


@dataclass(frozen=True)
class RoPE:
    """In each head, dimensions i and i + len(frequencies) turn by the position times frequency i.

    An image's row has three positions: in time, down and across. `axes` has the one for each frequency, as in M-RoPE.
    """

    target: str
    frequencies: tuple[float, ...]
    magnitude: float
    head_size: int
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ScaleByPosition:
    """Multiplies the target by 1 + beta ln(1 + position // period), which keeps attention sharp far out."""

    target: str
    beta: float
    period: int


@dataclass(frozen=True)
class KVCache:
    """What one layer keeps for each position. Later layers may read it too."""

    layer: int
    kv_heads: int
    head_size: int
    window: int = 0  # positions that a row sees, its own included; 0 for all
    latent_size: int = 0  # as in MLA, a value is so many of its key's first dimensions, and is not stored apart
    first_position: int = 0  # no row sees those before it
    is_bidirectional: bool = False  # a row also sees the later rows of its block: an image, or an encoder's input

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


@dataclass(frozen=True)
class StoreKV:
    """Stores each row's key and value. For a latent cache, both are the same buffer."""

    cache: KVCache
    keys: str
    values: str


@dataclass(frozen=True)
class Attention:
    """Attends to all that the row may see in the cache, which has the row's own key and value by now.

    Query heads share KV heads in equal groups, and `scale` multiplies the scores before the softmax.
    """

    out: str
    queries: str
    cache: KVCache
    scale: float
    sinks: Tensor | None = None  # for each head, a score that joins only the softmax's denominator
    # [head, distance]: what a score gains, from the farthest key back to the farthest ahead
    distance_biases: Tensor | None = None


@dataclass(frozen=True)
class CausalConv:
    """Convolves each channel over the last few rows, which are its recurrent state."""

    out: str
    source: str
    weight: Tensor  # [channel, tap], the oldest row's tap first
    bias: Tensor | None
    silu: bool


@dataclass(frozen=True)
class ScanHeads:
    """Heads whose recurrent state S is a matrix, of key dimensions by value dimensions.

    In each row a head takes a step of softplus(its column of `steps` + step_bias), and S decays by exp(rate * step).
    """

    key_size: int
    value_size: int
    key_heads: tuple[int, ...]  # for each head, whose query and key it uses
    steps: str
    step_bias: Tensor
    rates: Tensor


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet. The source is the queries, the keys and the values; the first two are made of length 1.

    After the decay, S += k (sigmoid(beta) (v - k S)), and the output is q S / sqrt(key_size).
    """

    out: str
    source: str
    heads: ScanHeads
    betas: str


@dataclass(frozen=True)
class SelectiveScan:
    """Mamba-2. The source is x, B and C: values, keys and queries.

    After the decay, S += B (step x), and the output is C S + skip x.
    """

    out: str
    source: str
    heads: ScanHeads
    skips: Tensor
    step_limits: tuple[float, float] = (0.0, math.inf)


class ActivationKind(enum.Enum):
    IDENTITY = enum.auto()
    SILU = enum.auto()
    GELU = enum.auto()  # in its tanh form
    SIGMOID = enum.auto()
    RELU_SQUARED = enum.auto()
    CLAMPED_SWIGLU = enum.auto()  # g sigmoid(alpha g) (clamp(up, -limit, limit) + 1), with g = min(gate, limit)
    GELU_ERF = enum.auto()
    TANH = enum.auto()


class Activation(NamedTuple):
    kind: ActivationKind
    alpha: float = 0.0
    limit: float = 0.0


IDENTITY = Activation(ActivationKind.IDENTITY)
SILU = Activation(ActivationKind.SILU)
GELU = Activation(ActivationKind.GELU)
GELU_ERF = Activation(ActivationKind.GELU_ERF)
TANH = Activation(ActivationKind.TANH)
SIGMOID = Activation(ActivationKind.SIGMOID)
RELU_SQUARED = Activation(ActivationKind.RELU_SQUARED)


@dataclass(frozen=True)
class Activate:
    """The activation of the source, and that times another buffer if one is given: SwiGLU is SILU with `times`."""

    out: str
    source: str
    activation: Activation
    times: str | None = None


@dataclass(frozen=True)
class GateHeads:
    """Multiplies each of the target's equal parts by the sigmoid of its own column of `gates`."""

    target: str
    gates: str


@dataclass(frozen=True)
class Add:
    """The target gains the source times a constant."""

    target: str
    source: str
    factor: float = 1.0


@dataclass(frozen=True)
class Scale:
    """Multiplies the target by a constant, which may be a tensor of one value."""

    target: str
    factor: float | Tensor


class Piece(NamedTuple):
    """Some columns of each head of a buffer."""

    source: str
    start: int
    width: int


@dataclass(frozen=True)
class Concatenate:
    """Joins the pieces, head by head. With one piece and one head, it is a slice."""

    out: str
    pieces: tuple[Piece, ...]
    heads: int = 1


@dataclass(frozen=True)
class Gather:
    """The source's columns in another order. Lowering places it, before a matrix that stores them so."""

    out: str
    source: str
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Router:
    """How a row's scores choose its `active` experts, and weigh them."""

    active: int
    normalize: bool  # the weights of the active ones sum to 1, before the scales
    sigmoid: bool = False  # of each score, in place of a softmax over all
    choice_bias: Tensor | None = None  # added to choose, but not to weigh
    scale: float = 1.0
    expert_scales: Tensor | None = None
    groups: int = 1  # of neighbouring experts. Each is rated by its best two, and only `active_groups` take part.
    active_groups: int = 1


@dataclass(frozen=True)
class ExpertProjection:
    """One matrix for each expert."""

    matrices: list[Tensor]
    biases: Tensor | None = None  # [expert, output]


@dataclass(frozen=True)
class Experts:
    """Each is down(activation(gate) * up), or down(activation(up)) without a gate."""

    gate: ExpertProjection | None
    up: ExpertProjection
    down: ExpertProjection
    activation: Activation


@dataclass(frozen=True)
class MoE:
    """The target gets, or with `accumulate` gains, the weighted outputs of each row's experts."""

    target: str
    source: str
    scores: str
    router: Router
    experts: Experts
    accumulate: bool
    norm: RMSNorm | None = None  # as in Linear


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


CacheWriter = StoreKV | CausalConv | DeltaRule | SelectiveScan
Operation = (
    Embedding
    | GivenRows
    | ImageRows
    | RMSNorm
    | LayerNorm
    | Clamp
    | Linear
    | HeadLinear
    | AddBias
    | RoPE
    | ScaleByPosition
    | Attention
    | Activate
    | GateHeads
    | Add
    | Scale
    | Concatenate
    | Gather
    | MoE
    | LoRA
    | KeepWanted
    | CacheWriter
)


@dataclass(frozen=True)
class Graph:
    """A whole model. The operations run in order, once in each step. Those that write a cache declare its shape."""

    operations: list[Operation]
    result: str  # the buffer that `head` turns into logits
    head: Tensor | None  # an encoder has none
    context: int  # the most positions that it is meant for
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap); 0 for none
    mtp: "Graph | None" = None  # its head for multi-token prediction, which shares its cache

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(op, CausalConv | DeltaRule | SelectiveScan) for op in self.operations)
