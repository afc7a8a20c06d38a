"""Embedding models and rerankers: an encoder, then pooling, then perhaps a few dense layers."""

from dataclasses import replace
from typing import NamedTuple

from tokenloom.errors import UnsupportedError
from tokenloom.models.architectures import build_graph
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Activate, AddBias, GivenRows, Graph, Linear, Operation
from tokenloom.models.retrieval import bert, mpnet
from tokenloom.models.retrieval.body import Body
from tokenloom.models.retrieval.pipeline import Dense, Pipeline, Task, read_pipeline, stated_task

_ENCODERS = {**dict.fromkeys(bert.MODEL_TYPES, bert.build), "mpnet": mpnet.build}


class RetrievalModel(NamedTuple):
    """All that turns an input's tokens into a vector, or into a score."""

    body: Body
    pipeline: Pipeline
    head: Graph | None  # from a pooled row to the result, if that takes any step

    @property
    def graphs(self) -> list[Graph]:
        return [self.body.graph, self.head] if self.head else [self.body.graph]


def task_of(model: Checkpoint) -> Task:
    """What the model is for, as far as its files say."""
    return stated_task(model) or ("embed" if str(model.config.get("model_type")) in _ENCODERS else "generate")


def build_retrieval_model(model: Checkpoint, task: Task) -> RetrievalModel:
    """Raises UnsupportedError if sentence-transformers might run it, and SetupError if it is broken."""
    build = _ENCODERS.get(str(model.config.get("model_type")))
    pipeline = read_pipeline(model, task, is_decoder=build is None)
    body = build(model, task == "rerank") if build else _decoder(model, task)
    width = body.width * len(pipeline.pooling)
    layers = [*body.classifier, *pipeline.dense_layers(width)]
    return RetrievalModel(body, pipeline, _head(layers, width, pipeline) if layers else None)


def _decoder(model: Checkpoint, task: Task) -> Body:
    """A language model without its head, which is how Qwen3-Embedding is stored."""

    def named(name: str) -> str:
        return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name

    graph = build_graph(model.renamed(named).with_config({}, {"tie_word_embeddings": True}))
    if task == "rerank" or graph.is_recurrent or graph.head is None:
        raise UnsupportedError(f"{model.name}: the native backend cannot {task} with this architecture")
    return Body(replace(graph, head=None), graph.head.shape[1])


def _head(layers: list[Dense], width: int, pipeline: Pipeline) -> Graph:
    operations: list[Operation] = [GivenRows("0", width)]
    for index, layer in enumerate(layers):
        out = str(index + 1)
        operations.append(Linear({out: layer.weight}, str(index), exact=True))
        if layer.bias is not None:
            operations.append(AddBias(out, layer.bias))
        operations.append(Activate(out, out, layer.activation))
    result = str(len(layers))
    return Graph([*operations, Activate(result, result, pipeline.activation)], result, None, context=1)
