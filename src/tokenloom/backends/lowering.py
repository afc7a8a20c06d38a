"""Turns a graph's operations into a program of the kernels."""

import math
from typing import assert_never

import numpy as np

from tokenloom import _kernels
from tokenloom.backends.packing import Weights
from tokenloom.backends.passes import drop_unwanted_rows, fold_norms, gather_inputs, join_products
from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import Tensor

KVFormats = tuple[_kernels.KVFormat, _kernels.KVFormat]  # of keys, and of values


class Lowering:
    """Gives each named buffer a number in the program, adds the operations to it, and their layers to the cache."""

    def __init__(
        self, program: _kernels.Program, cache: _kernels.Cache, weights: Weights, kv_formats: KVFormats
    ) -> None:
        self._program = program
        self._cache = cache
        self._weights = weights
        self._kv_formats = kv_formats
        self._buffers: dict[tuple[str, int], int] = {}  # by name and width
        self._widths: dict[str, int] = {}  # as last written
        self._rope_tables: dict[tuple[tuple[float, ...], float, tuple[int, ...]], int] = {}
        self._kv_layers: dict[ops.KVCache, int] = {}

    def run(self, graph: ops.Graph) -> int:
        """Returns the buffer that holds the result."""
        graph = gather_inputs(graph, self._weights.input_order)
        for operation in drop_unwanted_rows(join_products(fold_norms(graph))).operations:
            self._add(operation)
        return self._read(graph.result)

    @property
    def row_bytes(self) -> int:
        """The memory that each row of a step takes in the buffers."""
        return 4 * sum(width for _, width in self._buffers)

    def width_of(self, name: str) -> int:
        return self._widths[name]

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
        matrix = self._weights.matrix
        match op:
            case ops.Embedding():
                program.embed(write(op.out, op.table.shape[1]), matrix(op.table))
            case ops.GivenRows():
                program.given_rows(write(op.out, op.width))
            case ops.ImageRows():
                program.image_rows(read(op.target))
            case ops.LayerNorm():
                out = write(op.out, widths[op.source])
                program.layer_norm(out, read(op.source), _floats(op.weight), _floats(op.bias), op.epsilon)
            case ops.Clamp():
                program.clamp(
                    write(op.out, widths[op.source]), read(op.source), _floats(op.low)[0], _floats(op.high)[0]
                )
            case ops.RMSNorm():
                self._add_norm(op)
            case ops.Linear():
                source, norm = read(op.source), self._folded(op.norm)
                targets = [(write(out, tensor.shape[0]), matrix(tensor)) for out, tensor in op.targets.items()]
                program.linear(targets, source, op.accumulate, norm)
            case ops.HeadLinear():
                out = write(op.out, len(op.matrices) * op.matrices[0].shape[0])
                program.head_linear(out, read(op.source), [matrix(tensor) for tensor in op.matrices])
            case ops.AddBias():
                program.add_bias(read(op.target), _floats(op.bias))
            case ops.RoPE():
                if (key := (op.frequencies, op.magnitude, op.axes)) not in self._rope_tables:
                    self._rope_tables[key] = program.rope_table(*key)
                program.rope(read(op.target), self._rope_tables[key], op.head_size)
            case ops.ScaleByPosition():
                program.scale_by_position(read(op.target), op.beta, op.period)
            case ops.StoreKV():
                program.store_kv(self._kv_layer(op.cache), read(op.keys), read(op.values))
            case ops.Attention():
                out = write(op.out, widths[op.queries] // op.cache.head_size * op.cache.value_size)
                sinks, biases = _floats(op.sinks), _floats(op.distance_biases)
                program.attend(out, read(op.queries), self._kv_layers[op.cache], op.scale, sinks, biases)
            case ops.CausalConv():
                out = write(op.out, widths[op.source])
                program.convolve(out, read(op.source), _floats(op.weight), _floats(op.bias), op.silu)
            case ops.DeltaRule() | ops.SelectiveScan():
                self._add_scan(op)
            case ops.Activate():
                times = None if op.times is None else read(op.times)
                program.activate(write(op.out, widths[op.source]), read(op.source), times, _activation(op.activation))
            case ops.GateHeads():
                program.gate_heads(read(op.target), read(op.gates))
            case ops.Add():
                program.add(read(op.target), read(op.source), op.factor)
            case ops.Scale():
                program.scale(read(op.target), _floats(op.factor)[0] if isinstance(op.factor, Tensor) else op.factor)
            case ops.Concatenate():
                pieces = [_kernels.Piece(read(source), start, width) for source, start, width in op.pieces]
                program.concatenate(write(op.out, op.heads * sum(p.width for p in op.pieces)), pieces, op.heads)
            case ops.Gather():
                program.gather(write(op.out, len(op.columns)), read(op.source), op.columns)
            case ops.MoE():
                self._add_moe(op)
            case ops.LoRA():
                program.lora(read(op.target), read(op.source), matrix(op.down), matrix(op.up), op.lora_id)
            case ops.KeepWanted():
                program.keep_wanted([read(name) for name in op.buffers])
            case _:
                assert_never(op)

    def _add_norm(self, op: ops.RMSNorm) -> None:
        width = self._widths[op.source]
        out = self._write(op.out, width)
        self._program.rms_norm(out, self._read(op.source), _norm_weight(op, width), op.group or width, op.epsilon)

    def _folded(self, norm: ops.RMSNorm | None) -> _kernels.FoldedNorm | None:
        if norm is None:
            return None
        return _kernels.FoldedNorm(_norm_weight(norm, self._widths[norm.source]), norm.epsilon)

    def _kv_layer(self, cache: ops.KVCache) -> int:
        if cache not in self._kv_layers:
            sizes = (cache.kv_heads, cache.head_size, cache.value_size, cache.latent_size > 0, cache.window)
            layer = _kernels.KVLayer(*sizes, *self._kv_formats, cache.first_position, cache.is_bidirectional)
            self._kv_layers[cache] = self._cache.add_kv_layer(layer)
        return self._kv_layers[cache]

    def _add_scan(self, op: ops.DeltaRule | ops.SelectiveScan) -> None:
        heads = op.heads
        keys_width = len(set(heads.key_heads)) * heads.key_size
        values_width = len(heads.key_heads) * heads.value_size
        if isinstance(op, ops.DeltaRule):
            queries_at, keys_at, values_at = 0, keys_width, 2 * keys_width
            betas = self._read(op.betas)
            skips = [0.0] * len(heads.key_heads)
            step_limits = (0.0, math.inf)
        else:
            values_at, keys_at, queries_at = 0, values_width, values_width + keys_width
            betas = None
            skips = _floats(op.skips)
            step_limits = op.step_limits
        layer = _kernels.ScanLayer(
            heads.key_size,
            heads.value_size,
            queries_at,
            keys_at,
            values_at,
            heads.key_heads,
            _floats(heads.rates),
            _floats(heads.step_bias),
            skips,
            *step_limits,
        )
        out = self._write(op.out, values_width)
        self._program.scan(out, self._read(op.source), self._read(heads.steps), betas, layer)

    def _add_moe(self, op: ops.MoE) -> None:
        routing = op.router
        experts = op.experts
        own_scales = _floats(routing.expert_scales) or [1.0] * self._widths[op.scores]
        scales = [routing.scale * scale for scale in own_scales]
        router = _kernels.Router(
            routing.active,
            routing.sigmoid,
            routing.normalize,
            scales,
            _floats(routing.choice_bias),
            routing.groups,
            routing.active_groups,
        )
        gate, up, down = map(self._projection, (experts.gate, experts.up, experts.down))
        layer = _kernels.MoE(router, gate, up, down, _activation(experts.activation))
        target = self._write(op.target, self._widths[op.source])
        self._program.moe(
            target, self._read(op.source), self._read(op.scores), layer, op.accumulate, self._folded(op.norm)
        )

    def _projection(self, projection: ops.ExpertProjection | None) -> _kernels.ExpertProjection:
        if projection is None:
            return _kernels.ExpertProjection([], [])
        biases: list[float] = []
        if projection.biases is not None:
            padding = -projection.biases.shape[1] % _kernels.PANEL
            biases = np.pad(projection.biases.floats(), ((0, 0), (0, padding))).ravel().tolist()
        return _kernels.ExpertProjection([self._weights.matrix(tensor) for tensor in projection.matrices], biases)


def _norm_weight(norm: ops.RMSNorm, width: int) -> list[float]:
    weight = np.ones(1, np.float32) if norm.weight is None else norm.weight.floats()
    return list(np.resize((weight + norm.offset) * norm.scale, width).tolist())


def _floats(tensor: Tensor | None) -> list[float]:
    return [] if tensor is None else list(tensor.floats().ravel().tolist())


def _activation(activation: ops.Activation) -> _kernels.Activation:
    return _kernels.Activation(_kernels.ActivationKind[activation.kind.name], activation.alpha, activation.limit)
