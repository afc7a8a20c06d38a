"""Llama, as steps that its relatives can replace one at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import (
    GLU,
    AddBias,
    Attention,
    Embedding,
    Graph,
    KeepWanted,
    Linear,
    Operation,
    RMSNorm,
    RoPE,
)
from tokenloom.models.rope import RopeParameters, read_rope

Steps = Iterator[Operation]

# Settings that belong to other architectures, and would change the arithmetic if a model really used them.
_FOREIGN = ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "use_bidirectional_attention", "alibi")


class Llama:
    defaults: ClassVar[Mapping[str, Any]] = {}  # where they differ from Llama's
    gelu = False

    def __init__(self, model: Checkpoint) -> None:
        model = self.model = model.with_config(self.defaults)
        for key in _FOREIGN:
            model.require(key, False)
        model.require("is_causal", True)
        if not self.gelu:
            model.require("hidden_act", "silu", "swish")
        self.width = model.count("hidden_size")
        self.layers = model.count("num_hidden_layers")
        self.heads = model.count("num_attention_heads")
        self.kv_heads = model.count("num_key_value_heads", self.heads)
        self.head_size = model.count("head_dim", self.width // self.heads)
        self.epsilon = model.number("rms_norm_eps", 1e-6)
        self.scale = float(self.head_size**-0.5)
        self.context = model.count("max_position_embeddings", 2048)
        self._used: set[str] = set()
        if self.heads % self.kv_heads:
            raise SetupError(f"{model.name}: num_attention_heads must be a multiple of num_key_value_heads")

    def graph(self) -> Graph:
        table = self.tensor("model.embed_tokens.weight", self.model.count("vocab_size"), self.width)
        operations = list(self.embedding(table))
        for layer in range(self.layers):
            operations += self.layer(layer, f"model.layers.{layer}")
        operations.append(self.norm("normed", "residual", "model.norm"))
        tied = self.model.config.get("tie_word_embeddings") and "lm_head.weight" not in self.model.tensors
        head = table if tied else self.tensor("lm_head.weight", *table.shape)
        for name in self.model.tensors.keys() - self._used:
            if name.startswith(("model.layers.", "lm_head.", "blk.")) and "rotary_emb" not in name:
                raise UnsupportedError(f"{self.model.name}: its tensor {name} is no part of this architecture")
        return Graph(operations, "normed", head, self.layers, self.kv_heads, self.head_size, self.context)

    def embedding(self, table: Tensor) -> Steps:
        yield Embedding("residual", table)

    def layer(self, index: int, name: str) -> Steps:
        yield self.norm("normed", "residual", f"{name}.input_layernorm")
        yield from self.attention(index, f"{name}.self_attn", "residual")
        yield self.norm("normed", "residual", f"{name}.post_attention_layernorm")
        yield from self.feed_forward(index, f"{name}.mlp", "residual")

    def attention(self, index: int, name: str, out: str) -> Steps:
        sizes = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        yield from self.queries_keys_values(name, {part: heads * self.head_size for part, heads in sizes.items()})
        if rope := self.rope(index):
            self.context = rope.context
            yield from (RoPE(part, rope.frequencies, rope.magnitude) for part in "qk")
        yield Attention("attended", "q", "k", "v", index, self.scale, self.window(index))
        if index == self.layers - 1:
            yield KeepWanted(("residual", "attended"))
        yield from self.project({out: (f"{name}.o_proj", self.width)}, "attended", self.heads * self.head_size)

    def queries_keys_values(self, name: str, sizes: dict[str, int]) -> Steps:
        return self.project({part: (f"{name}.{part}_proj", size) for part, size in sizes.items()}, "normed", self.width)

    def rope(self, index: int) -> RopeParameters | None:
        return read_rope(self.model, self.head_size)

    def window(self, index: int) -> int:
        return 0

    def feed_forward(self, index: int, name: str, out: str) -> Steps:
        inner = self.model.count("intermediate_size")
        yield from self.gate_and_up(name, inner)
        yield GLU("gate", "gate", "up", self.gelu)
        yield from self.project({out: (f"{name}.down_proj", self.width)}, "gate", inner)

    def gate_and_up(self, name: str, inner: int) -> Steps:
        return self.project({part: (f"{name}.{part}_proj", inner) for part in ("gate", "up")}, "normed", self.width)

    def norm(self, out: str, source: str, name: str, size: int | None = None) -> RMSNorm:
        return RMSNorm(out, source, self.tensor(f"{name}.weight", size or self.width), self.epsilon)

    def project(self, targets: dict[str, tuple[str, int]], source: str, inputs: int) -> Steps:
        """Each target has a module's name and its number of outputs. The residual is added to, not replaced."""
        matrices = {out: self.tensor(f"{name}.weight", size, inputs) for out, (name, size) in targets.items()}
        yield Linear(matrices, source, accumulate="residual" in targets)
        for out, (name, size) in targets.items():
            if f"{name}.bias" in self.model.tensors:
                yield AddBias(out, self.tensor(f"{name}.bias", size))

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return self.model.tensor(name, *shape)

    def listed(self, key: str, index: int) -> Any:
        """A layer's entry in a setting that has one for each; None if the config lacks that setting."""
        values = self.model.config.get(key)
        if values is not None and (not isinstance(values, list) or len(values) < self.layers):
            raise SetupError(f"{self.model.name}: {key} in the config needs an entry for each layer")
        return values and values[index]

    def window_if(self, index: int, by_default: bool) -> int:
        """The sliding window, if `layer_types` gives this layer one or, without that setting, `by_default` does."""
        kind = self.listed("layer_types", index)
        if kind not in (None, "full_attention", "sliding_attention"):
            raise UnsupportedError(f"{self.model.name}: the config's layer_types entry {kind!r} is not supported")
        slides = by_default if kind is None else kind == "sliding_attention"
        return self.model.count("sliding_window") if slides and self.model.config.get("sliding_window") else 0
