"""Turns a graph's operations into a program of the kernels."""

from typing import assert_never

from tokenloom._kernels import Program
from tokenloom.backends.packing import Weights
from tokenloom.backends.passes import drop_unwanted_rows
from tokenloom.models import graph as ops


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
        program = self._program
        read = self._read
        write = self._write
        widths = self._widths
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
                down = self._weights.matrix(op.down)
                up = self._weights.matrix(op.up)
                program.lora(read(op.target), read(op.source), down, up, op.lora_id)
            case ops.KeepWanted():
                program.keep_wanted([read(name) for name in op.buffers])
            case _:
                assert_never(op)
