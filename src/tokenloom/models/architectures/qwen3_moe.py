"""Qwen 3 with a mixture of experts in some or all layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Steps
from tokenloom.models.architectures.qwen3 import Qwen3
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.graph import MoE


class Qwen3Moe(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096, "max_window_layers": 0}

    def feed_forward(self, index: int, name: str, out: str) -> Steps:
        model = self.model
        if index in (model.config.get("mlp_only_layers") or ()) or (index + 1) % model.count("decoder_sparse_step", 1):
            yield from super().feed_forward(index, name, out)
            return
        count = model.count("num_local_experts" if "num_local_experts" in model.config else "num_experts")
        router = self.tensor(f"{name}.gate.weight", count, self.width)
        experts = [self._expert(f"{name}.experts", expert, count) for expert in range(count)]
        yield MoE(
            out, "normed", router, experts, model.count("num_experts_per_tok"), bool(model.config.get("norm_topk_prob"))
        )

    def _expert(self, name: str, expert: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Files hold the experts one by one, or stacked, or stacked with gate and up joined."""
        inner, width = self.model.count("moe_intermediate_size"), self.width

        def matrix(part: str, *shape: int) -> Tensor:
            if f"{name}.{part}" in self.model.tensors:
                return self.tensor(f"{name}.{part}", count, *shape).layer(expert)
            return self.tensor(f"{name}.{expert}.{part}.weight", *shape)

        down = matrix("down_proj", width, inner)
        if f"{name}.gate_up_proj" not in self.model.tensors:
            return matrix("gate_proj", inner, width), matrix("up_proj", inner, width), down
        joined = matrix("gate_up_proj", 2 * inner, width)
        return joined.rows(0, inner), joined.rows(inner, inner), down
