"""Embeddings, norms and projections."""

from collections.abc import Mapping, Sequence
from itertools import accumulate as running_sums

from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.graph import Add, AddBias, Embedding, Linear, RMSNorm


def embedding(graph: GraphBuilder, out: str) -> Tensor:
    """Returns the table, which the head may share."""
    table = graph.tensor("model.embed_tokens.weight", graph.model.count("vocab_size"), graph.hidden_size)
    graph.add(Embedding(out, table))
    return table


def lm_head(graph: GraphBuilder, table: Tensor) -> Tensor:
    if graph.model.config.get("tie_word_embeddings") and "lm_head.weight" not in graph.model.tensors:
        return table
    return graph.tensor("lm_head.weight", *table.shape)


def rms_norm(
    graph: GraphBuilder, name: str, out: str, source: str, *, size: int | None = None, offset: float = 0.0
) -> None:
    """With a `size` of one head, each head is normalized apart."""
    size = size or graph.hidden_size
    graph.add(RMSNorm(out, source, graph.tensor(f"{name}.weight", size), graph.norm_epsilon, offset, size))


def add_normed_branch(graph: GraphBuilder, name: str, *, offset: float = 0.0) -> None:
    """For families that have a norm after each branch too: "residual" gains the norm of "branch"."""
    rms_norm(graph, name, "branch", "branch", offset=offset)
    graph.add(Add("residual", "branch"))


def linear(
    graph: GraphBuilder, targets: Mapping[str, tuple[str, int]], source: str, inputs: int, *, accumulate: bool = False
) -> None:
    """For each target buffer, a module's name and its number of outputs. A module that has a bias gets it."""
    matrices = {out: graph.tensor(f"{name}.weight", size, inputs) for out, (name, size) in targets.items()}
    graph.add(Linear(matrices, source, accumulate))
    for out, (name, size) in targets.items():
        if bias := graph.optional(f"{name}.bias", size):
            graph.add(AddBias(out, bias))


def fused_linear(graph: GraphBuilder, name: str, sizes: Mapping[str, int], source: str) -> None:
    """One stored matrix whose rows are those of several, in the order of `sizes`."""
    ends = list(running_sums(sizes.values()))
    rows = {out: range(end - size, end) for (out, size), end in zip(sizes.items(), ends, strict=True)}
    split_linear(graph, name, rows, source, graph.hidden_size)


def split_linear(graph: GraphBuilder, name: str, rows: Mapping[str, Sequence[int]], source: str, inputs: int) -> None:
    """One stored matrix, each of whose rows goes to one of the target buffers."""
    outputs = sum(map(len, rows.values()))
    matrix = graph.tensor(f"{name}.weight", outputs, inputs)
    graph.add(Linear({out: matrix.take_rows(own) for out, own in rows.items()}, source))
    if bias := graph.optional(f"{name}.bias", outputs):
        for out, own in rows.items():
            graph.add(AddBias(out, bias.take_rows(own)))
