import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
PANEL: int
MAX_HEAD_SIZE: int
MAX_TAPS: int
MAX_ROLLBACK: int
GREEDY_BELOW: float

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Indices = NDArray[np.int32]
_Sampling = tuple[float, int, float, float, int, NDArray[np.int64], NDArray[np.float32]]
_State = tuple[int, int, int, Sequence[tuple[int, int]]]
_Span = tuple[
    Sequence[int],
    int,
    Sequence[int],
    int,
    int,
    Sequence[int],
    _State | None,
    Sequence[tuple[int, int, int]],
    Sequence[tuple[int, int]],
    Sequence[tuple[int, NDArray[np.float32]]],
]

def instruction_sets() -> list[str]: ...
def packed_size(outputs: int, inputs: int, format: Format, /) -> int: ...
def stored_row_bytes(format: Format, inputs: int, /) -> int: ...
def dequantize(pool: ThreadPool, data: _Bytes, stored: Format, grid: _Bytes | None, out: _Floats) -> None: ...
def unpack_codes(pool: ThreadPool, words: NDArray[np.uint32], bits: int, places: _Indices, out: _Bytes) -> None: ...
def scale_codes(
    pool: ThreadPool, codes: _Bytes, values: _Floats, groups: _Indices, scales: _Floats, zeros: _Floats, out: _Floats
) -> None: ...
def decode_trellis(
    pool: ThreadPool,
    words: NDArray[np.uint32],
    values: _Floats,
    input_scales: _Floats,
    output_scales: _Floats,
    out: _Floats,
) -> None: ...
def logarithm(x: float, /) -> float: ...
def top_mass(keys: NDArray[np.float32], weights: NDArray[np.float32], mass: float, /) -> NDArray[np.int64]: ...

class Format(enum.Enum):
    F32 = 0
    F16 = 1
    BF16 = 2
    Q8_0 = 3
    Q5_0 = 4
    Q4_0 = 5
    Q2_0 = 6
    Q1_0 = 7
    Q5_1 = 8
    Q4_1 = 9
    TQ2_0 = 10
    TQ1_0 = 11
    MXFP4 = 12
    Q6_K = 13
    Q5_K = 14
    Q4_K = 15
    Q3_K = 16
    Q2_K = 17
    IQ4_NL = 18
    IQ4_XS = 19
    IQ3_S = 20
    IQ3_XXS = 21
    IQ2_S = 22
    IQ2_XS = 23
    IQ2_XXS = 24
    IQ1_M = 25
    IQ1_S = 26
    INT8 = 27
    INT4 = 28
    UINT4_G32 = 29
    UINT4_G128 = 30
    NVFP4 = 31
    Q8_H = 32

class Matrix:
    @staticmethod
    def over(data: NDArray[np.uint8], outputs: int, inputs: int, format: Format) -> Matrix: ...
    @property
    def outputs(self) -> int: ...

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...
    def resize(self, threads: int, placement: Sequence[Sequence[int]] = ()) -> None: ...

class Cpu:
    def __init__(self, pool: ThreadPool, instruction_set: str, /) -> None: ...
    def allocate(self, outputs: int, inputs: int, format: Format, /) -> Matrix: ...
    def sample(
        self, rows: NDArray[np.float32], vocab_size: int, settings: Sequence[_Sampling]
    ) -> list[tuple[int, float]]: ...
    def pack(
        self, data: _Bytes, stored: Format, outputs: int, inputs: int, format: Format, grid: _Bytes | None = None
    ) -> _Bytes: ...
    def pack_rows(
        self, matrix: Matrix, first: int, data: _Bytes, stored: Format, grid: _Bytes | None = None
    ) -> None: ...
    def multiply(
        self,
        matrix: Matrix,
        rows: NDArray[np.float32],
        out: NDArray[np.float32],
        high_precision: bool = False,
        allowed: NDArray[np.uint32] | None = None,
        soft_cap: float = 0.0,
    ) -> None: ...

class PageKind(enum.Enum):
    FULL = 0
    WINDOW = 1
    STATE = 2

class KVFormat(enum.Enum):
    INT16 = 0
    INT8 = 1

class KVLayer:
    def __init__(
        self,
        kv_heads: int,
        key_size: int,
        value_size: int,
        is_latent: bool,
        window: int,
        key_format: KVFormat,
        value_format: KVFormat,
        first_position: int,
        is_bidirectional: bool,
        /,
    ) -> None: ...

class Cache:
    def add_kv_layer(self, layer: KVLayer, /) -> int: ...
    def page_bytes(self, kind: PageKind, /) -> int: ...
    def reserve(self, kind: PageKind, count: int, /) -> None: ...
    def copy_page(self, kind: PageKind, source: int, target: int, /) -> None: ...
    def read_page(self, kind: PageKind, page: int, /) -> NDArray[np.uint8]: ...
    def write_page(self, kind: PageKind, page: int, data: NDArray[np.uint8], /) -> int: ...
    def discard_page(self, kind: PageKind, page: int, /) -> None: ...

class ActivationKind(enum.Enum):
    IDENTITY = 0
    SILU = 1
    GELU = 2
    SIGMOID = 3
    RELU_SQUARED = 4
    CLAMPED_SWIGLU = 5
    GELU_ERF = 6
    TANH = 7

class Activation:
    def __init__(self, kind: ActivationKind, alpha: float, limit: float, /) -> None: ...

class FoldedNorm:
    def __init__(self, weight: Sequence[float], epsilon: float, /) -> None: ...

class Piece:
    def __init__(self, source: int, start: int, width: int, /) -> None: ...

class Router:
    def __init__(
        self,
        active: int,
        sigmoid: bool,
        normalize: bool,
        scales: Sequence[float],
        choice_bias: Sequence[float],
        groups: int,
        active_groups: int,
        /,
    ) -> None: ...

class ExpertProjection:
    def __init__(self, matrices: Sequence[Matrix], biases: Sequence[float], /) -> None: ...

class MoE:
    def __init__(
        self,
        router: Router,
        gate: ExpertProjection,
        up: ExpertProjection,
        down: ExpertProjection,
        activation: Activation,
        /,
    ) -> None: ...

class ScanLayer:
    def __init__(
        self,
        key_size: int,
        value_size: int,
        queries_at: int,
        keys_at: int,
        values_at: int,
        key_heads: Sequence[int],
        rates: Sequence[float],
        step_biases: Sequence[float],
        skips: Sequence[float],
        least_step: float,
        most_step: float,
        /,
    ) -> None: ...

class Program:
    def __init__(self, cpu: Cpu, cache: Cache, /) -> None: ...
    def buffer(self, width: int, /) -> int: ...
    def rope_table(self, frequencies: Sequence[float], magnitude: float, axes: Sequence[int], /) -> int: ...
    def embed(self, out: int, table: Matrix, /) -> None: ...
    def given_rows(self, out: int, /) -> None: ...
    def image_rows(self, target: int, /) -> None: ...
    def layer_norm(
        self, out: int, source: int, weight: Sequence[float], bias: Sequence[float], epsilon: float, /
    ) -> None: ...
    def clamp(self, out: int, source: int, low: float, high: float, /) -> None: ...
    def rms_norm(self, out: int, source: int, weight: Sequence[float], group: int, epsilon: float, /) -> None: ...
    def linear(
        self, targets: Sequence[tuple[int, Matrix]], source: int, accumulate: bool, norm: FoldedNorm | None = None
    ) -> None: ...
    def head_linear(self, out: int, source: int, matrices: Sequence[Matrix], /) -> None: ...
    def add_bias(self, target: int, bias: Sequence[float], /) -> None: ...
    def activate(self, out: int, source: int, times: int | None, activation: Activation) -> None: ...
    def gate_heads(self, target: int, gates: int, /) -> None: ...
    def add(self, target: int, source: int, factor: float, /) -> None: ...
    def scale(self, target: int, factor: float, /) -> None: ...
    def gather(self, out: int, source: int, columns: Sequence[int], /) -> None: ...
    def concatenate(self, out: int, pieces: Sequence[Piece], parts: int, /) -> None: ...
    def moe(
        self, target: int, source: int, scores: int, layer: MoE, accumulate: bool, norm: FoldedNorm | None = None
    ) -> None: ...
    def lora(self, target: int, source: int, down: Matrix, up: Matrix, lora_id: int, /) -> None: ...
    def rope(self, target: int, rope_table: int, head_size: int, /) -> None: ...
    def scale_by_position(self, target: int, beta: float, period: int, /) -> None: ...
    def store_kv(self, layer: int, keys: int, values: int, /) -> None: ...
    def attend(
        self,
        out: int,
        queries: int,
        layer: int,
        scale: float,
        sinks: Sequence[float],
        distance_biases: Sequence[float],
        /,
    ) -> None: ...
    def convolve(
        self, out: int, source: int, weights: Sequence[float], bias: Sequence[float], silu: bool, /
    ) -> None: ...
    def scan(self, out: int, source: int, steps: int, betas: int | None, layer: ScanLayer) -> None: ...
    def keep_wanted(self, buffers: Sequence[int], /) -> None: ...
    def run(
        self, spans: Sequence[_Span], result: int, given: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]: ...
    def begin(self, spans: Sequence[_Span], given: NDArray[np.float32] | None, high_precision: bool) -> None: ...
    def advance(self, seconds: float, /) -> bool: ...
    def result(self, buffer: int, /) -> NDArray[np.float32]: ...
    def shrink(self) -> None: ...
    def take_timers(self) -> list[tuple[str, float, int, int, float, float]]: ...

class LogitKernels:
    @staticmethod
    def on(instruction_set: str, /) -> LogitKernels: ...
    def highest(self, values: NDArray[np.float32], /) -> float: ...
    def exp_sum(self, values: NDArray[np.float32], shift: float, out: NDArray[np.float32] | None = None) -> float: ...
    def apply_mask(self, values: NDArray[np.float32], mask: NDArray[np.uint32]) -> None: ...
    def top_k(self, values: NDArray[np.float32], k: int, /) -> NDArray[np.int64]: ...
    def top_p(self, logits: NDArray[np.float32], share: float, /) -> NDArray[np.int64]: ...
    def draw(self, weights: NDArray[np.float32], tokens: NDArray[np.int64] | None, key: int) -> int: ...
    def sample(self, logits: NDArray[np.float32], settings: _Sampling) -> tuple[int, float]: ...
