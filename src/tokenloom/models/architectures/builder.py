"""Collects a graph's operations, and keeps count of the checkpoint's tensors that they use."""

from typing import Any

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Graph, Operation

# Settings that belong to other architectures, and would change the arithmetic if a model really used them.
_FOREIGN = ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "use_bidirectional_attention", "alibi")


class GraphBuilder:
    """A decoder's sizes, and the operations so far. The functions in `layers.py` add to it."""

    def __init__(self, model: Checkpoint) -> None:
        for key in _FOREIGN:
            model.require(key, False)
        model.require("is_causal", True)
        self.model = model
        self.hidden_size = model.count("hidden_size")
        self.num_layers = model.count("num_hidden_layers")
        self.num_heads = model.count("num_attention_heads")
        self.num_kv_heads = model.count("num_key_value_heads", self.num_heads)
        self.head_size = model.count("head_dim", self.hidden_size // self.num_heads)
        self.norm_epsilon = model.number("rms_norm_eps", 1e-6)
        if self.num_heads % self.num_kv_heads:
            raise SetupError(f"{model.name}: num_attention_heads must be a multiple of num_key_value_heads")
        self._operations: list[Operation] = []
        self._used: set[str] = set()

    def add(self, operation: Operation) -> None:
        self._operations.append(operation)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return self.model.tensor(name, *shape)

    def layer_setting(self, key: str, layer: int) -> Any:
        """A layer's entry in a setting that has one for each; None if the config lacks that setting."""
        values = self.model.config.get(key)
        if values is None:
            return None
        if not isinstance(values, list) or len(values) < self.num_layers:
            raise SetupError(f"{self.model.name}: {key} in the config needs an entry for each layer")
        return values[layer]

    def finish(self, result: str, head: Tensor, context: int) -> Graph:
        """The graph. A layer's tensor that nothing has used means that this is another architecture after all."""
        for name in sorted(self.model.tensors.keys() - self._used):
            if name.startswith(("model.layers.", "lm_head.", "blk.")) and "rotary_emb" not in name:
                raise UnsupportedError(f"{self.model.name}: its tensor {name} is no part of this architecture")
        return Graph(self._operations, result, head, self.num_layers, self.num_kv_heads, self.head_size, context)
