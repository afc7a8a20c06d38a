"""Rewrites of a graph that make it cheaper to run, and leave its results as they are but for rounding."""

from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

from tokenloom.models import graph as ops
from tokenloom.models.checkpoint import Tensor


def drop_unwanted_rows(graph: ops.Graph) -> ops.Graph:
    """Most rows of a prompt only have to fill the cache, so they are dropped after the last write to it.

    In Gemma 4 E2B, whose last 20 layers only read the cache, that is more than half of the model.
    """
    operations = graph.operations
    needs_all = ops.CacheWriter | ops.GivenRows
    cut = max((index + 1 for index, op in enumerate(operations) if isinstance(op, needs_all)), default=0)
    live = {graph.result}
    for operation in reversed(operations[cut:]):
        read, replaced = _buffers_of(operation)
        live = (live - replaced) | read
    return replace(graph, operations=[*operations[:cut], ops.KeepWanted(tuple(sorted(live))), *operations[cut:]])


def fold_norms(graph: ops.Graph) -> ops.Graph:
    """A product that reads a norm's result reads the norm's source instead, and applies the norm itself.

    The norm then needs no pass of its own. It stays only where something else reads it, such as a LoRA adapter.
    """
    operations: list[ops.Operation] = []
    norms: dict[str, ops.RMSNorm] = {}  # by the buffer that holds each, while its source is unchanged too
    for op in graph.operations:
        if isinstance(op, ops.Linear | ops.MoE) and (norm := norms.get(op.source)) and _is_whole(norm, _inputs_of(op)):
            operations.append(replace(op, source=norm.source, norm=norm))
        else:
            operations.append(op)
        _, written = _buffers_of(op)
        norms = {out: norm for out, norm in norms.items() if not written & {out, norm.source}}
        if isinstance(op, ops.RMSNorm) and op.out != op.source:
            norms[op.out] = op
    return _without_unread_norms(replace(graph, operations=operations))


def join_products(graph: ops.Graph) -> ops.Graph:
    """Neighbouring products of one source become one, which quantizes it once and has one barrier."""
    operations: list[ops.Operation] = []
    for op in graph.operations:
        last = operations[-1] if operations else None
        if isinstance(op, ops.Linear) and isinstance(last, ops.Linear) and _can_join(last, op):
            operations[-1] = replace(last, targets=last.targets | op.targets)
        else:
            operations.append(op)
    return replace(graph, operations=operations)


def gather_inputs(graph: ops.Graph, order_of: Callable[[Tensor], tuple[int, ...] | None]) -> ops.Graph:
    """A matrix whose inputs are stored out of order, as with GPTQ's desc_act, reads a copy of its source in that order.

    Its weights then keep their groups, and so their values.
    """
    operations: list[ops.Operation] = []
    for op in graph.operations:
        if not isinstance(op, ops.Linear):
            operations.append(op)
            continue
        by_order: dict[tuple[int, ...] | None, dict[str, Tensor]] = {}
        for out, matrix in op.targets.items():
            by_order.setdefault(order_of(matrix), {})[out] = matrix
        for order, targets in by_order.items():
            if order is not None:
                operations.append(ops.Gather("gathered", op.source, order))
            operations.append(replace(op, targets=targets, source=op.source if order is None else "gathered"))
    return replace(graph, operations=operations)


def drop_needless_windows(graph: ops.Graph, context: int) -> ops.Graph:
    """A window as long as the context never slides, as in Phi-4-mini. Full pages can be reused at any position."""
    operations = [
        replace(op, cache=replace(op.cache, window=0))
        if isinstance(op, ops.StoreKV | ops.Attention) and op.cache.window >= context
        else op
        for op in graph.operations
    ]
    return replace(graph, operations=operations)


def share_caches(graph: ops.Graph) -> ops.Graph:
    """An encoder reads its input in one step, so each layer's keys and values can take the place of the last one's."""
    operations = [
        replace(op, cache=replace(op.cache, layer=0)) if isinstance(op, ops.StoreKV | ops.Attention) else op
        for op in graph.operations
    ]
    return replace(graph, operations=operations)


def _inputs_of(op: ops.Linear | ops.MoE) -> int:
    matrices = op.targets.values() if isinstance(op, ops.Linear) else op.experts.up.matrices
    return next(iter(matrices)).shape[1]


def _is_whole(norm: ops.RMSNorm, width: int) -> bool:
    return norm.group in (0, width)


def _can_join(first: ops.Linear, second: ops.Linear) -> bool:
    is_alike = replace(first, targets={}) == replace(second, targets={})
    return is_alike and not first.targets.keys() & {second.source, *second.targets}


def _without_unread_norms(graph: ops.Graph) -> ops.Graph:
    kept = []
    live = {graph.result}
    for op in reversed(graph.operations):
        if not isinstance(op, ops.RMSNorm) or op.out in live:
            read, replaced = _buffers_of(op)
            live = (live - replaced) | read
            kept.append(op)
    return replace(graph, operations=kept[::-1])


def _buffers_of(op: ops.Operation) -> tuple[set[str], set[str]]:
    """The buffers that an operation reads, and those that it writes."""
    match op:
        case ops.Embedding() | ops.GivenRows():
            return set(), {op.out}
        case ops.RMSNorm() | ops.LayerNorm() | ops.Clamp() | ops.HeadLinear() | ops.CausalConv() | ops.Gather():
            return {op.source}, {op.out}
        case ops.Linear():
            return {op.source, *op.targets} if op.accumulate else {op.source}, set(op.targets)
        case ops.MoE():
            return {op.source, op.scores, op.target} if op.accumulate else {op.source, op.scores}, {op.target}
        case ops.AddBias() | ops.RoPE() | ops.Scale() | ops.ScaleByPosition() | ops.ImageRows():
            return {op.target}, {op.target}
        case ops.Add() | ops.LoRA():
            return {op.target, op.source}, {op.target}
        case ops.GateHeads():
            return {op.target, op.gates}, {op.target}
        case ops.Activate():
            return {op.source, op.times or op.source}, {op.out}
        case ops.Concatenate():
            return {piece.source for piece in op.pieces}, {op.out}
        case ops.StoreKV():
            return {op.keys, op.values}, set()
        case ops.Attention():
            return {op.queries}, {op.out}
        case ops.DeltaRule():
            return {op.source, op.heads.steps, op.betas}, {op.out}
        case ops.SelectiveScan():
            return {op.source, op.heads.steps}, {op.out}
        case ops.KeepWanted():
            return set(op.buffers), set(op.buffers)
        case _:
            assert_never(op)
