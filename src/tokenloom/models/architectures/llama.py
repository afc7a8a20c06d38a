"""Llama, as steps that its relatives can replace one at a time."""

from collections.abc import Iterator

from tokenloom.events import SetupError
from tokenloom.models import rope
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import AddBias, Attend, Embed, Gate, Graph, KeepWanted, Norm, Operation, Project, Rotate

Steps = Iterator[Operation]


class Llama:
    def __init__(self, model: Checkpoint) -> None:
        model.require("hidden_act", "silu", "swish")
        self.model = model
        self.width = model.count("hidden_size")
        self.layers = model.count("num_hidden_layers")
        self.heads = model.count("num_attention_heads")
        self.kv_heads = model.count("num_key_value_heads", self.heads)
        self.head_size = model.count("head_dim", self.width // self.heads)
        self.epsilon = model.number("rms_norm_eps", 1e-6)
        if self.heads % self.kv_heads:
            raise SetupError(f"{model.name}: num_attention_heads must be a multiple of num_key_value_heads")

    def graph(self) -> Graph:
        table = self.model.tensor("model.embed_tokens.weight", self.model.count("vocab_size"), self.width)
        operations: list[Operation] = [Embed("stream", table)]
        for layer in range(self.layers):
            operations += self.layer(layer, f"model.layers.{layer}")
        operations.append(self.norm("normed", "stream", "model.norm"))
        context = self.model.count("max_position_embeddings", 2048)
        return Graph(operations, "normed", self.head(table), self.layers, self.kv_heads, self.head_size, context)

    def head(self, table: Tensor) -> Tensor:
        if self.model.config.get("tie_word_embeddings") and "lm_head.weight" not in self.model.tensors:
            return table
        return self.model.tensor("lm_head.weight", *table.shape)

    def layer(self, index: int, name: str) -> Steps:
        yield self.norm("normed", "stream", f"{name}.input_layernorm")
        yield from self.attention(index, f"{name}.self_attn")
        yield from self.project(
            {"stream": (f"{name}.self_attn.o_proj", self.width)}, "mixed", self.heads * self.head_size
        )
        yield self.norm("normed", "stream", f"{name}.post_attention_layernorm")
        yield from self.feed_forward(f"{name}.mlp")

    def attention(self, index: int, name: str) -> Steps:
        sizes = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        targets = {part: (f"{name}.{part}_proj", heads * self.head_size) for part, heads in sizes.items()}
        yield from self.project(targets, "normed", self.width)
        frequencies = rope.frequencies(self.model, self.head_size)
        yield from (Rotate("q", frequencies), Rotate("k", frequencies))
        yield Attend("mixed", "q", "k", "v", index, self.head_size**-0.5)
        if index == self.layers - 1:
            yield KeepWanted(("stream", "mixed"))

    def feed_forward(self, name: str) -> Steps:
        inner = self.model.count("intermediate_size")
        yield from self.project({part: (f"{name}.{part}_proj", inner) for part in ("gate", "up")}, "normed", self.width)
        yield Gate("gate", "gate", "up")
        yield from self.project({"stream": (f"{name}.down_proj", self.width)}, "gate", inner)

    def norm(self, out: str, source: str, name: str) -> Norm:
        return Norm(out, source, self.model.tensor(f"{name}.weight", self.width), self.epsilon)

    def project(self, targets: dict[str, tuple[str, int]], source: str, inputs: int) -> Steps:
        """Each target has a module's name and its number of outputs. The stream is added to, not replaced."""
        matrices = {out: self.model.tensor(f"{name}.weight", size, inputs) for out, (name, size) in targets.items()}
        yield Project(matrices, source, accumulate="stream" in targets)
        for out, (name, size) in targets.items():
            if f"{name}.bias" in self.model.tensors:
                yield AddBias(out, self.model.tensor(f"{name}.bias", size))


def describe(model: Checkpoint) -> Graph:
    return Llama(model).graph()
