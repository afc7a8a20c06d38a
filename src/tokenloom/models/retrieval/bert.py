"""BERT, RoBERTa and XLM-RoBERTa: learned positions, and a LayerNorm after each branch."""

import re
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import SetupError
from tokenloom.models.architectures.builder import GraphBuilder
from tokenloom.models.architectures.layers import attend_both_ways, layer_norm, linear, named_activation, two_layer_mlp
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import IDENTITY, TANH, Add, Embedding, GivenRows
from tokenloom.models.retrieval.body import Body
from tokenloom.models.retrieval.pipeline import Dense

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


def build(model: Checkpoint, reranks: bool, distance_biases: Tensor | None = None) -> Body:
    """`distance_biases` are for MPNet, which is RoBERTa in all else."""
    model.require("position_embedding_type", "absolute")
    model.require("is_decoder", False)
    model.require("auto_map")  # some models call themselves BERT, and bring other code
    graph = GraphBuilder(model.renamed(_plain_name))
    size = graph.hidden_size
    epsilon = model.number("layer_norm_eps", 1e-12)
    activation = named_activation(model, "hidden_act", "gelu")
    is_roberta = model.config["model_type"] != "bert"

    graph.add(Embedding("residual", graph.tensor("embeddings.word_embeddings.weight", model.count("vocab_size"), size)))
    graph.add(GivenRows("positions", size))
    graph.add(Add("residual", "positions"))
    layer_norm(graph, "embeddings.LayerNorm", "residual", "residual", epsilon)
    for layer in range(graph.num_layers):
        name = f"encoder.layer.{layer}"
        parts = {part[0]: (f"{name}.attention.self.{part}", size) for part in ("query", "key", "value")}
        linear(graph, parts, "residual", size)
        attend_both_ways(graph, distance_biases=distance_biases)
        linear(graph, {"residual": (f"{name}.attention.output.dense", size)}, "attended", size, accumulate=True)
        layer_norm(graph, f"{name}.attention.output.LayerNorm", "residual", "residual", epsilon)
        two_layer_mlp(graph, f"{name}.intermediate.dense", f"{name}.output.dense", "residual", activation)
        layer_norm(graph, f"{name}.output.LayerNorm", "residual", "residual", epsilon)

    positions = _Positions(graph, is_roberta)
    classifier = _classifier(graph, is_roberta) if reranks else []
    return Body(graph.finish("residual", None, positions.context), size, positions, classifier, positions.num_types)


class _Positions:
    """The rows for each token's position and type. The tables are small, and are never quantized."""

    def __init__(self, graph: GraphBuilder, is_roberta: bool) -> None:
        model = graph.model
        count = model.count("max_position_embeddings", 512)
        self._positions = cache(graph.tensor("embeddings.position_embeddings.weight", count, graph.hidden_size).floats)
        types = graph.optional(
            "embeddings.token_type_embeddings.weight", model.count("type_vocab_size", 2), graph.hidden_size
        )
        self._types = cache(types.floats) if types else None
        self.num_types = types.shape[0] if types else 0
        # RoBERTa counts on from its padding token's id, and that token takes no position.
        self._padding = model.with_config({"pad_token_id": 1}).count_or_zero("pad_token_id") if is_roberta else -1
        self.context = count - self._padding - 1

    def __call__(self, tokens: NDArray[np.int32], types: NDArray[np.int32]) -> NDArray[np.float32]:
        is_counted = tokens != self._padding
        rows: NDArray[np.float32] = self._positions()[np.where(is_counted, is_counted.cumsum(), 0) + self._padding]
        if self._types is not None:
            rows += self._types()[types if self.num_types > 1 else 0]
        return rows


def _classifier(graph: GraphBuilder, is_roberta: bool) -> list[Dense]:
    first, last = ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    size = graph.hidden_size
    scores = graph.model.tensors.get(f"{last}.weight")
    if scores is None or scores.shape[:1] != (1,):
        raise SetupError(f"{graph.model.name} is not a reranker: it has no classifier that gives one score")
    return [
        Dense(graph.tensor(f"{first}.weight", size, size), graph.tensor(f"{first}.bias", size), TANH),
        Dense(graph.tensor(f"{last}.weight", 1, size), graph.tensor(f"{last}.bias", 1), IDENTITY),
    ]


def _plain_name(name: str) -> str:
    """Without the prefix of a model that has a head, and the names that TensorFlow had for a norm's tensors."""
    name = re.sub(r"^(bert|roberta|mpnet)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
