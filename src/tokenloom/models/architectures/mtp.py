"""A head for multi-token prediction (MTP), as DeepSeek V3 introduced it.

It joins a token's embedding with the hidden state of the position before, and puts that through one more layer and the
model's own head. So it guesses the next token without the model. Its tensors go by GLM's names here: as the layer after
the last.
"""

from dataclasses import replace

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.family import MtpLayer
from tokenloom.models.architectures.layers import linear, rms_norm
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Attention, Concatenate, Embedding, GivenRows, Graph, Piece, StoreKV


def build_mtp(model: Checkpoint, layer: MtpLayer, served: Graph) -> Graph | None:
    """None if the checkpoint has no such head. Of several, the first is used, again for each further token."""
    index = model.count("num_hidden_layers")
    model = model.renamed(lambda name: layer.rename(name, index))
    if not model.has(index, "eh_proj.weight"):
        return None
    graph = GraphBuilder(model)
    name = f"model.layers.{index}"
    size = graph.hidden_size
    offset = layer.norm_offset(model)
    table = next(op.table for op in served.operations if isinstance(op, Embedding))
    if table.shape[1] != size:
        raise SetupError(f"{model.name} is the MTP head of another model")

    graph.add(Embedding("embedding", table))
    rms_norm(graph, f"{name}.enorm", "embedding", "embedding", offset=offset)
    graph.add(GivenRows("hidden", size))
    rms_norm(graph, f"{name}.hnorm", "hidden", "hidden", offset=offset)
    graph.add(Concatenate("joined", (Piece("embedding", 0, size), Piece("hidden", 0, size))))
    linear(graph, {"residual": (f"{name}.eh_proj", size)}, "joined", 2 * size)
    layer.build(graph, index)
    has_own_norm = model.has(index, "shared_head.norm.weight")
    rms_norm(graph, f"{name}.shared_head.norm" if has_own_norm else "model.norm", "normed", "residual", offset=offset)

    # No hidden state comes before the first token, so the head has never seen a key there.
    operations = [
        replace(op, cache=replace(op.cache, first_position=1)) if isinstance(op, StoreKV | Attention) else op
        for op in graph.operations
    ]
    return replace(served, operations=operations, result="normed")
