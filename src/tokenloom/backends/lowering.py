"""Packs a graph's weights, and turns its operations into a program of the kernels."""

from collections.abc import Callable
from typing import assert_never

from tokenloom._kernels import Cpu, Format, Matrix, Program
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import Tensor

_BYTES_PER_WEIGHT = {Format.F32: 4.0, Format.F16: 2.0, Format.BF16: 2.0, Format.Q8_0: 34 / 32, Format.Q4_0: 18 / 32}


class Weights:
    """Packs each matrix once, when it is first asked for."""

    def __init__(self, cpu: Cpu, graph: ops.Graph, quantization: str, progress: Callable[[float], None]) -> None:
        self._cpu = cpu
        self._progress = progress
        self._packed: dict[Tensor, Matrix] = {}
        tables = [graph.head, *(op.table for op in graph.operations if isinstance(op, ops.Embed))]
        inner = [matrix for op in graph.operations if isinstance(op, ops.Project) for matrix in op.targets.values()]
        if quantization == "none":
            self._formats = {tensor: Format[tensor.dtype] for tensor in tables + inner}
        else:  # an error in the head goes straight into the logits, so it keeps 8 bits
            self._formats = dict.fromkeys(inner, Format[quantization.upper()]) | dict.fromkeys(tables, Format.Q8_0)
        self.total_bytes = sum(map(self._bytes, self._formats))
        self.description = "weights as stored" if quantization == "none" else f"weights quantized to {quantization}"
        self._packed_bytes = 0

    def matrix(self, tensor: Tensor) -> Matrix:
        if tensor not in self._packed:
            outputs, inputs = tensor.shape
            stored, wanted = Format[tensor.dtype], self._formats[tensor]
            self._packed[tensor] = self._cpu.pack(tensor.read(), stored, outputs, inputs, wanted)
            self._packed_bytes += self._bytes(tensor)
            self._progress(self._packed_bytes / self.total_bytes)
        return self._packed[tensor]

    def _bytes(self, tensor: Tensor) -> int:
        return int(tensor.size * _BYTES_PER_WEIGHT[self._formats[tensor]])


class Lowering:
    def __init__(self, program: Program, weights: Weights) -> None:
        self._program = program
        self._weights = weights
        self._buffers: dict[tuple[str, int], int] = {}  # by name and width
        self._widths: dict[str, int] = {}  # as last written
        self._rotations: dict[tuple[float, ...], int] = {}

    def run(self, graph: ops.Graph) -> int:
        """Returns the buffer that holds the result."""
        for operation in graph.operations:
            self._add(operation)
        return self._read(graph.result)

    def _read(self, name: str) -> int:
        return self._buffers[name, self._widths[name]]

    def _write(self, name: str, width: int) -> int:
        self._widths[name] = width
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._program.buffer(width)
        return self._read(name)

    def _add(self, op: ops.Operation) -> None:
        program, read, write, widths = self._program, self._read, self._write, self._widths
        match op:
            case ops.Embed():
                program.embed(write(op.out, op.table.shape[1]), self._weights.matrix(op.table))
            case ops.Norm():
                weight = op.weight.floats().tolist()
                program.rms_norm(write(op.out, widths[op.source]), read(op.source), weight, op.epsilon)
            case ops.Project():
                targets = [(write(out, t.shape[0]), self._weights.matrix(t)) for out, t in op.targets.items()]
                program.project(targets, read(op.source), op.accumulate)
            case ops.AddBias():
                program.add_bias(read(op.target), op.bias.floats().tolist())
            case ops.Rotate():
                if op.frequencies not in self._rotations:
                    self._rotations[op.frequencies] = program.rotation(op.frequencies)
                program.rotate(read(op.target), self._rotations[op.frequencies])
            case ops.Attend():
                out = write(op.out, widths[op.queries])
                program.attend(out, read(op.queries), read(op.keys), read(op.values), op.layer, op.scale, op.window)
            case ops.Gate():
                program.silu_gate(write(op.out, widths[op.gate]), read(op.gate), read(op.up))
            case ops.KeepWanted():
                program.keep_wanted([read(name) for name in op.buffers])
            case _:
                assert_never(op)
