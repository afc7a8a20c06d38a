"""LoRA adapters in PEFT's format, woven into a graph."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.files import read_json
from tokenloom.models.checkpoint import FLOATS, Tensor, computed
from tokenloom.models.folder import read_safetensors
from tokenloom.models.graph import Graph, Linear, LoRA, Operation
from tokenloom.models.weight_file import WeightFile
from tokenloom.models.wrappers import is_in_encoder, plain_name

_VARIANTS = ("use_dora", "use_qalora", "lora_bias", "alora_invocation_tokens", "layer_replication", "fan_in_fan_out")


@dataclass(frozen=True)
class LoraAdapter:
    """An adapter as it is stored: a pair of low-rank matrices for each module that it changes."""

    name: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    file: WeightFile

    def scale(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(matching, self.config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if self.config.get("use_rslora") else rank
        )


def read_lora(name: str, folder: Path) -> LoraAdapter:
    config = read_json(folder / "adapter_config.json", required=True)
    if config.get("peft_type") != "LORA":
        raise SetupError(f"the adapter {name} is of type {config.get('peft_type')}; only LORA is supported")
    for key in _VARIANTS:
        if config.get(key):
            raise SetupError(f"the adapter {name} sets {key}, which is not supported")
    file = WeightFile(folder / "adapter_model.safetensors")
    tensors = {
        plain_name(key.removeprefix("base_model.model.")): tensor
        for key, tensor in read_safetensors(file).items()
        if not is_in_encoder(key)  # "all-linear" adapts those too, and no text goes through them
    }
    return LoraAdapter(name, config, tensors, file)


def with_lora(graph: Graph, lora: LoraAdapter, lora_id: int) -> Graph:
    """The graph with the adapter's matrices added, for the rows that have this id."""
    operations: list[Operation] = []
    unused = set(lora.tensors)
    for operation in graph.operations:
        operations.append(operation)
        if not isinstance(operation, Linear):
            continue
        for target, matrix in operation.targets.items():
            module = matrix.name.removesuffix(".weight")
            down_name = f"{module}.lora_A.weight"
            up_name = f"{module}.lora_B.weight"
            if down_name in lora.tensors and up_name in lora.tensors:
                unused -= {down_name, up_name}
                down, up = _fitted(lora, module, matrix, lora.tensors[down_name], lora.tensors[up_name])
                operations.append(LoRA(target, operation.source, down, up, lora_id))
    if unused or not lora.tensors:
        first = min(unused, default="nothing")
        raise SetupError(f"the adapter {lora.name} changes {first}, which cannot be adapted here")
    return replace(graph, operations=operations)


def _fitted(lora: LoraAdapter, module: str, matrix: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    rank = down.shape[0]
    outputs, inputs = matrix.shape
    rows_fit = up.shape[0] == (matrix.whole_rows or outputs)
    if down.shape[1:] != (inputs,) or up.shape[1:] != (rank,) or not rows_fit or {down.dtype, up.dtype} - set(FLOATS):
        raise SetupError(f"the adapter {lora.name} was not made for this model: {module} does not fit")
    own = up.take_rows(matrix.picked_rows) if matrix.picked_rows else up
    scale = lora.scale(module, rank)
    return down, computed(up.name, own.shape, lambda: own.floats() * scale)
