"""Packs a graph's weights, and turns its operations into a program of the kernels."""

import logging
from collections.abc import Callable, Iterator
from typing import assert_never

from tokenloom._kernels import Cpu, Format, Matrix, Program
from tokenloom.backends.passes import drop_unwanted_rows
from tokenloom.errors import SetupError
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import FLOATS, Tensor, in_memory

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
}


class Weights:
    """Packs each matrix once, when it is first asked for."""

    def __init__(self, cpu: Cpu, graph: ops.Graph, quantization: str, progress: Callable[[float], None]) -> None:
        self._cpu = cpu
        self._progress = progress
        self._packed: dict[Tensor, Matrix] = {}
        self._formats: dict[Tensor, str] = {}
        for tensor, narrowest in _matrices(graph, quantization.upper()):
            is_kept = narrowest == "NONE" or tensor.dtype not in FLOATS
            self._formats[tensor] = narrowest if not is_kept else tensor.dtype if tensor.dtype in _BITS else "Q8_0"
        if widened := sorted({tensor.dtype for tensor in self._formats if tensor.dtype not in _BITS}):
            log.warning("Weights in %s are widened to Q8_0, which takes more memory", ", ".join(widened))
        if quantization != "none" and any(tensor.dtype not in FLOATS for tensor in self._formats):
            log.info("--quantization has no effect on weights that are quantized already")
            quantization = "none"
        self.total_bytes = sum(map(self._bytes, self._formats))
        self.description = "weights as stored" if quantization == "none" else f"weights quantized to {quantization}"
        self._packed_bytes = 0

    def matrix(self, tensor: Tensor) -> Matrix:
        if tensor not in self._packed:
            try:
                source = tensor if tensor.dtype in _BITS else in_memory(tensor.name, tensor.floats())
            except NotImplementedError:
                raise SetupError(f"weights in {tensor.dtype} need --backend llamacpp") from None
            outputs, inputs = tensor.shape
            stored, wanted = Format[source.dtype], Format[self._formats[tensor]]
            self._packed[tensor] = self._cpu.pack(source.read(), stored, outputs, inputs, wanted)
            self._packed_bytes += self._bytes(tensor)
            self._progress(self._packed_bytes / self.total_bytes)
        return self._packed[tensor]

    def _bytes(self, tensor: Tensor) -> int:
        return int(tensor.size * _BITS[self._formats[tensor]] / 8)


def _matrices(graph: ops.Graph, quantization: str) -> Iterator[tuple[Tensor, str]]:
    """Each matrix, and what it becomes if it is stored as floats."""
    tables = "NONE" if quantization == "NONE" else "Q8_0"  # an error in the head goes straight into the logits
    yield graph.head, tables
    for op in graph.operations:
        if isinstance(op, ops.Embedding):
            yield op.table, tables
        elif isinstance(op, ops.Linear):
            yield from ((matrix, quantization) for matrix in op.targets.values())
        elif isinstance(op, ops.MoE):
            yield op.router, "NONE"
            yield from ((matrix, quantization) for expert in op.experts for matrix in expert)
        elif isinstance(op, ops.LoRA):
            yield from ((op.down, "NONE"), (op.up, "NONE"))


class Lowering:
    """Gives each named buffer a number in the program, and adds the operations to it."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self._program = program
        self._weights = weights
        self._buffers: dict[tuple[str, int], int] = {}  # by name and width
        self._widths: dict[str, int] = {}  # as last written
        self._rope_tables: dict[tuple[tuple[float, ...], float], int] = {}

    def run(self, graph: ops.Graph) -> int:
        """Returns the buffer that holds the result."""
        for operation in drop_unwanted_rows(graph).operations:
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
            case ops.Embedding():
                program.embed(write(op.out, op.table.shape[1]), self._weights.matrix(op.table))
            case ops.RMSNorm():
                weight = (op.weight.floats() + op.offset).tolist()
                program.rms_norm(write(op.out, widths[op.source]), read(op.source), weight, op.epsilon)
            case ops.Linear():
                targets = [(write(out, t.shape[0]), self._weights.matrix(t)) for out, t in op.targets.items()]
                program.linear(targets, read(op.source), op.accumulate)
            case ops.AddBias():
                program.add_bias(read(op.target), op.bias.floats().tolist())
            case ops.RoPE():
                if (key := (op.frequencies, op.magnitude)) not in self._rope_tables:
                    self._rope_tables[key] = program.rope_table(*key)
                program.rope(read(op.target), self._rope_tables[key])
            case ops.Attention():
                out = write(op.out, widths[op.queries])
                program.attend(out, read(op.queries), read(op.keys), read(op.values), op.layer, op.scale, op.window)
            case ops.GLU():
                program.glu(write(op.out, widths[op.gate]), read(op.gate), read(op.up), op.gelu)
            case ops.Add():
                program.add(read(op.target), read(op.source))
            case ops.Scale():
                program.scale(read(op.target), op.factor)
            case ops.MoE():
                matrix = self._weights.matrix
                self._add(ops.Linear({"expert scores": op.router}, op.source))
                experts = [(matrix(gate), matrix(up), matrix(down)) for gate, up, down in op.experts]
                target = write(op.target, widths[op.source])
                program.moe(
                    target, read(op.source), read("expert scores"), experts, op.active, op.normalize, op.accumulate
                )
            case ops.LoRA():
                down, up = self._weights.matrix(op.down), self._weights.matrix(op.up)
                program.lora(read(op.target), read(op.source), down, up, op.lora_id)
            case ops.KeepWanted():
                program.keep_wanted([read(name) for name in op.buffers])
            case _:
                assert_never(op)
