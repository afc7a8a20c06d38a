"""Collects a graph's operations, and keeps count of the checkpoint's tensors that they use."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.graph import Graph, Operation

_LAYER = re.compile(r"(?:model\.layers|encoder\.layer|blk|v\.blk)\.(\d+)\.")


class GraphBuilder:
    """A model's sizes, and the operations so far. The functions in `layers/` add to it."""

    def __init__(self, model: Checkpoint) -> None:
        self.model = model
        self.hidden_size = model.count("hidden_size")
        self.num_layers = model.count("num_hidden_layers")
        self.num_heads = model.count("num_attention_heads")
        self.num_kv_heads = model.count("num_key_value_heads", self.num_heads)
        self.head_size = model.count("head_dim", self.hidden_size // self.num_heads)
        self.norm_epsilon = model.number("rms_norm_eps", 1e-6)
        if self.num_heads % self.num_kv_heads:
            raise SetupError(f"{model.name}: num_attention_heads must be a multiple of num_key_value_heads")
        self.operations: list[Operation] = []
        self._used: set[str] = set()

    def add(self, operation: Operation) -> None:
        self.operations.append(operation)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return self.model.tensor(name, *shape)

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor, whatever dimensions of length 1 a file has given it, or however it has folded it."""
        stored = self.model.tensors.get(name)
        if stored is None or stored.size != math.prod(shape):
            return self.tensor(name, *shape)  # which says what is wrong
        return replace(self.tensor(name, *stored.shape), shape=shape)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self.model.tensors else None

    def ignore(self, prefix: str) -> None:
        """For tensors that checkpoints may have, and that transformers passes over too."""
        self._used.update(name for name in self.model.tensors if name.startswith(prefix))

    def layer_type(self, layer: int, known: Collection[str], default: str) -> str:
        """A layer's entry in the config's `layer_types`."""
        kind = self.layer_setting("layer_types", layer) or default
        if not isinstance(kind, str) or kind not in known:
            raise UnsupportedError(f"{self.model.name}: the config's layer_types entry {kind!r} is not supported")
        return kind

    def layer_setting(self, key: str, layer: int) -> Any:
        """A layer's entry in a setting that has one for each; None if the config lacks that setting."""
        values = self.model.config.get(key)
        if values is None:
            return None
        if not isinstance(values, list) or len(values) < self.num_layers:
            raise SetupError(f"{self.model.name}: {key} in the config needs an entry for each layer")
        return values[layer]

    def finish(self, result: str, head: Tensor | None, context: int, logit_cap: float = 0.0) -> Graph:
        """The graph. A layer's tensor that nothing has used means that this is another architecture after all."""
        draft_layers = range(self.num_layers, self.num_layers + self.model.count_or_zero("num_nextn_predict_layers"))
        for name in sorted(self.model.tensors.keys() - self._used):
            layer = _LAYER.match(name)
            if "rotary_emb" in name or (layer and int(layer[1]) in draft_layers):
                continue
            if layer or name.startswith("lm_head."):
                raise UnsupportedError(f"{self.model.name}: its tensor {name} is no part of this architecture")
        return Graph(self.operations, result, head, context, logit_cap)
