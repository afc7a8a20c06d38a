"""MPNet: RoBERTa, with a learned bias on each score for the distance between its two tokens."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.models.checkpoint import Checkpoint, computed
from tokenloom.models.retrieval import bert
from tokenloom.models.retrieval.body import Body

_BERT_NAMES = {
    ".attn.q.": ".self.query.",
    ".attn.k.": ".self.key.",
    ".attn.v.": ".self.value.",
    ".attn.o.": ".output.dense.",
    ".attention.LayerNorm.": ".attention.output.LayerNorm.",
}
# The least distance in each bucket of one direction: one each up to 8, and then growing by the root of 2.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


def build(model: Checkpoint, reranks: bool) -> Body:
    model = model.renamed(_as_in_bert)
    heads = model.count("num_attention_heads")
    reach = model.count("max_position_embeddings", 512)
    buckets = model.tensor("encoder.relative_attention_bias.weight", 2 * len(_BUCKET_STARTS), heads)
    biases = computed("distance biases", (heads, 2 * reach + 1), lambda: buckets.floats()[_buckets(reach)].T)
    return bert.build(model, reranks, biases)


def _buckets(reach: int) -> NDArray[np.intp]:
    """For each distance from a query to its key. Keys ahead of it have the second half."""
    distances = np.arange(-reach, reach + 1)
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(distances), side="right") - 1
    return np.where(distances > 0, buckets + len(_BUCKET_STARTS), buckets)


def _as_in_bert(name: str) -> str:
    for own, usual in _BERT_NAMES.items():
        name = name.replace(own, usual)
    return name.removeprefix("mpnet.")
