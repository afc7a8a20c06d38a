"""Chooses the format of each of a graph's matrices, and packs them for the kernels."""

import logging
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenloom._kernels import PANEL, Cpu, Format, Matrix, packed_size
from tokenloom.backends.runtime import Cores
from tokenloom.backends.weight_cache import PackedFile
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
    """Packs each matrix once: all together into a file that is then mapped, or else as each is first asked for."""

    def __init__(
        self,
        cpu: Cpu,
        cores: Cores,
        graph: ops.Graph,
        quantization: str,
        progress: Callable[[float], None],
        file: PackedFile | None,
    ) -> None:
        self.mapped_bytes = 0
        self._cpu = cpu
        self._cores = cores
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
        if file is not None:
            # Adapters are small and come and go, so they stay out of it.
            adapters = {tensor for op in graph.operations if isinstance(op, ops.LoRA) for tensor in (op.down, op.up)}
            self._map(file, [tensor for tensor in self._formats if tensor not in adapters])

    def matrix(self, tensor: Tensor) -> Matrix:
        if tensor not in self._packed:
            matrix = self._cpu.allocate(*self._shape(tensor))
            for first, _, data, stored in self._chunks(tensor):
                with self._cores.turn():
                    self._cpu.pack_rows(matrix, first, data, stored)
            self._packed[tensor] = matrix
        return self._packed[tensor]

    def _map(self, file: PackedFile, tensors: list[Tensor]) -> None:
        sizes = [packed_size(*self._shape(tensor)) for tensor in tensors]
        contents = [(tensor.name, tensor.shape, self._formats[tensor]) for tensor in tensors]
        data = file.map(contents, sum(sizes), self._packed_chunks(tensors))
        if data is None:
            return
        self.mapped_bytes = len(data)
        for tensor, size, end in zip(tensors, sizes, accumulate(sizes), strict=True):
            self._packed[tensor] = Matrix.over(data[end - size : end], *self._shape(tensor))

    def _packed_chunks(self, tensors: list[Tensor]) -> Iterator[NDArray[np.uint8]]:
        for tensor in tensors:
            _, inputs, kind = self._shape(tensor)
            for _, count, data, stored in self._chunks(tensor):
                with self._cores.turn():
                    packed = self._cpu.pack(data, stored, count, inputs, kind)
                yield packed

    def _shape(self, tensor: Tensor) -> tuple[int, int, Format]:
        outputs, inputs = tensor.shape
        return outputs, inputs, Format[self._formats[tensor]]

    def _chunks(self, tensor: Tensor) -> Iterator[tuple[int, int, NDArray[np.uint8], Format]]:
        """Whole panels as they are stored: the first row, the number of rows, their bytes and their format.

        They are read outside our turn on the cores, so that a slow disk holds up no other model.
        """
        outputs = tensor.shape[0]
        step = max(_BYTES_READ_AT_ONCE * outputs // tensor.num_bytes // PANEL, 1) * PANEL
        for first in range(0, outputs, step):
            rows = tensor.rows(first, min(step, outputs - first))
            source = rows if rows.dtype in _BITS else computed(rows.name, rows.shape, rows.floats)
            try:
                data = source.read()
            except NotImplementedError:
                raise SetupError(f"weights in {rows.dtype} need --backend llamacpp") from None
            yield first, rows.shape[0], data, Format[source.dtype]
            self._done_bytes += _bytes_of(rows, self._formats[tensor])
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
    if graph.mtp is not None:
        yield from _matrices(graph.mtp, quantization)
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
