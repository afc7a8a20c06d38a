"""Chooses the format of each of a graph's matrices, and packs them for the kernels."""

import logging
from collections.abc import Callable, Iterator

from tokenloom._kernels import PANEL, Cpu, Format, Matrix
from tokenloom.backends.runtime import current_runtime
from tokenloom.errors import SetupError
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import FLOATS, Tensor, computed

log = logging.getLogger(__name__)

_BITS = {
    "F32": 32,
    "F16": 16,
    "BF16": 16,
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q5_0": 5.5,
    "Q4_K": 4.625,
    "Q5_K": 5.625,
    "Q6_K": 6.625,
    "MXFP4": 4.25,
}
_BYTES_READ_AT_ONCE = 128 << 20  # a table of embeddings can have several gigabytes


def packed_bytes(graph: ops.Graph, quantization: str) -> int:
    """The memory that the weights are going to take."""
    return sum(_bytes_of(tensor, kind) for tensor, kind in _choose_formats(graph, quantization).items())


class Weights:
    """Packs each matrix once, when it is first asked for."""

    def __init__(
        self, cpu: Cpu, threads: int, graph: ops.Graph, quantization: str, progress: Callable[[float], None]
    ) -> None:
        self._cpu = cpu
        self._threads = threads
        self._progress = progress
        self._packed: dict[Tensor, Matrix] = {}
        self._formats = _choose_formats(graph, quantization)
        if widened := sorted({tensor.dtype for tensor in self._formats if tensor.dtype not in _BITS}):
            log.warning("Weights in %s are widened to Q8_0, which takes more memory", ", ".join(widened))
        self.description = "weights as stored" if quantization == "none" else f"weights quantized to {quantization}"
        if quantization != "none" and all(
            tensor.dtype not in FLOATS for tensor, wanted in _matrices(graph, quantization) if wanted == quantization
        ):
            log.info("--quantization has no effect on weights that are quantized already")
            self.description = "weights as stored"
        self._total_bytes = packed_bytes(graph, quantization)
        self._done_bytes = 0

    def matrix(self, tensor: Tensor) -> Matrix:
        if tensor not in self._packed:
            outputs, inputs = tensor.shape
            matrix = self._cpu.allocate(outputs, inputs, Format[self._formats[tensor]])
            step = max(_BYTES_READ_AT_ONCE * outputs // tensor.num_bytes // PANEL, 1) * PANEL
            for first in range(0, outputs, step):
                self._pack_rows(matrix, first, tensor.rows(first, min(step, outputs - first)), self._formats[tensor])
            self._packed[tensor] = matrix
        return self._packed[tensor]

    def _pack_rows(self, matrix: Matrix, first: int, rows: Tensor, kind: str) -> None:
        source = rows if rows.dtype in _BITS else computed(rows.name, rows.shape, rows.floats)
        try:
            data = source.read()  # before our turn, so that a slow disk holds up no other model
        except NotImplementedError:
            raise SetupError(f"weights in {rows.dtype} need --backend llamacpp") from None
        with current_runtime().turn(self._threads):
            self._cpu.pack_rows(matrix, first, data, Format[source.dtype])
        self._done_bytes += _bytes_of(rows, kind)
        self._progress(min(self._done_bytes / self._total_bytes, 1.0))


def _bytes_of(tensor: Tensor, kind: str) -> int:
    return int(tensor.size * _BITS[kind] / 8)


def _choose_formats(graph: ops.Graph, quantization: str) -> dict[Tensor, str]:
    formats = {}
    for tensor, wanted in _matrices(graph, quantization.upper()):
        if tensor.dtype in FLOATS and wanted != "NONE":
            formats[tensor] = wanted
        elif tensor.dtype in _BITS:
            formats[tensor] = tensor.dtype
        else:
            formats[tensor] = "Q8_0"
    return formats


def _matrices(graph: ops.Graph, quantization: str) -> Iterator[tuple[Tensor, str]]:
    """Each matrix, and what it becomes if it is stored as floats."""
    tables = "NONE" if quantization == "NONE" else "Q8_0"  # an error in the head goes straight into the logits
    yield graph.head, tables
    for op in graph.operations:
        if isinstance(op, ops.Embedding):
            yield op.table, tables
        elif isinstance(op, ops.Linear):
            yield from ((matrix, "NONE" if op.exact else quantization) for matrix in op.targets.values())
        elif isinstance(op, ops.HeadLinear):
            yield from ((matrix, quantization) for matrix in op.matrices)
        elif isinstance(op, ops.MoE):
            projections = filter(None, (op.experts.gate, op.experts.up, op.experts.down))
            yield from ((matrix, quantization) for projection in projections for matrix in projection.matrices)
        elif isinstance(op, ops.LoRA):
            yield from ((op.down, "NONE"), (op.up, "NONE"))
