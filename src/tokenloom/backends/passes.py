"""Rewrites of a graph that make it cheaper to run, and leave its results as they are."""

from dataclasses import replace
from typing import assert_never

from tokenloom.models import graph as ops


def drop_unwanted_rows(graph: ops.Graph) -> ops.Graph:
    """Most rows of a prompt only have to fill the KV cache, so they are dropped after its last use."""
    operations = graph.operations
    cut = 1 + max(index for index, op in enumerate(operations) if isinstance(op, ops.Attention))
    live = {graph.result}
    for operation in reversed(operations[cut:]):
        read, replaced = _buffers_of(operation)
        live = (live - replaced) | read
    return replace(graph, operations=[*operations[:cut], ops.KeepWanted(tuple(sorted(live))), *operations[cut:]])


def _buffers_of(op: ops.Operation) -> tuple[set[str], set[str]]:
    """The buffers that an operation reads, and those that it writes."""
    match op:
        case ops.Embedding():
            return set(), {op.out}
        case ops.RMSNorm():
            return {op.source}, {op.out}
        case ops.Linear():
            return {op.source, *op.targets} if op.accumulate else {op.source}, set(op.targets)
        case ops.MoE():
            return {op.source, op.target} if op.accumulate else {op.source}, {op.target}
        case ops.AddBias() | ops.RoPE() | ops.Scale():
            return {op.target}, {op.target}
        case ops.Add() | ops.LoRA():
            return {op.target, op.source}, {op.target}
        case ops.Attention():
            return {op.queries, op.keys, op.values}, {op.out}
        case ops.GLU():
            return {op.gate, op.up}, {op.out}
        case ops.KeepWanted():
            return set(op.buffers), set(op.buffers)
        case _:
            assert_never(op)
