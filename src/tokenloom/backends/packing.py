"""Packs a graph's matrices for the kernels."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom._kernels import PANEL, Cpu, Format, Matrix, packed_size
from tokenloom.backends.formats import choose_formats, describe
from tokenloom.backends.runtime import Cores
from tokenloom.backends.weight_cache import PackedFile
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import FLOATS, Tensor
from tokenloom.models.grids import grid_of

# A table of embeddings can have a billion. This many are decoded in a small fraction of a second, for which other
# models wait their turn on the cores.
_WEIGHTS_READ_AT_ONCE = 16 << 20
_CHUNK_ROWS = 4 * PANEL  # whole panels, and whole rotations of EXL3


class _Chunk(NamedTuple):
    first_row: int
    num_rows: int
    data: NDArray[np.uint8]
    dtype: str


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
        self._formats = choose_formats(graph, quantization)
        self.description = describe(self._formats, quantization)
        self._total_weights = sum(tensor.size for tensor in self._formats)
        self._done_weights = 0
        with cores.turn():  # which gives the pool this model's threads, for the decoders to use
            pass
        if file is not None:
            # Adapters are small and come and go, so they stay out of it.
            adapters = {tensor for op in graph.operations if isinstance(op, ops.LoRA) for tensor in (op.down, op.up)}
            self._map(file, [tensor for tensor in self._formats if tensor not in adapters])

    def matrix(self, tensor: Tensor) -> Matrix:
        if tensor not in self._packed:
            matrix = self._cpu.allocate(*self._shape(tensor))
            for first, _, data, dtype in self._chunks(tensor):
                grid = grid_of(dtype)
                with self._cores.turn():
                    self._cpu.pack_rows(matrix, first, data, Format[dtype], grid)
            self._packed[tensor] = matrix
        return self._packed[tensor]

    def input_order(self, tensor: Tensor) -> tuple[int, ...] | None:
        """Which input each column of its matrix takes, unless they are in order."""
        if tensor.input_order is None or self._formats[tensor] != tensor.dtype:
            return None
        order = tensor.input_order()
        return None if np.array_equal(order, np.arange(len(order))) else tuple(order.tolist())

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
            for _, count, data, dtype in self._chunks(tensor):
                grid = grid_of(dtype)
                with self._cores.turn():
                    packed = self._cpu.pack(data, Format[dtype], count, inputs, kind, grid)
                yield packed

    def _shape(self, tensor: Tensor) -> tuple[int, int, Format]:
        outputs, inputs = tensor.shape
        return outputs, inputs, Format[self._formats[tensor]]

    def _chunks(self, tensor: Tensor) -> Iterator[_Chunk]:
        """Whole panels, as they are stored or as floats.

        They are read outside our turn on the cores, so that a slow disk holds up no other model.
        """
        outputs, inputs = tensor.shape
        step = max(_WEIGHTS_READ_AT_ONCE // inputs // _CHUNK_ROWS, 1) * _CHUNK_ROWS
        for first in range(0, outputs, step):
            rows = tensor.rows(first, min(step, outputs - first))
            if rows.dtype in (*FLOATS, self._formats[tensor]):
                yield _Chunk(first, rows.shape[0], rows.read(), rows.dtype)
            else:
                yield _Chunk(first, rows.shape[0], rows.floats().ravel().view(np.uint8), "F32")
            self._done_weights += rows.size
            self._progress(min(self._done_weights / self._total_weights, 1.0))
