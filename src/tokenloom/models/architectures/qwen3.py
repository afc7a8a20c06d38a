"""Qwen 3: Qwen 2, with a norm on each query and key head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Steps
from tokenloom.models.architectures.qwen2 import Qwen2


class Qwen3(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def queries_keys_values(self, name: str, sizes: dict[str, int]) -> Steps:
        yield from super().queries_keys_values(name, sizes)
        yield from (self.norm(part, part, f"{name}.{part}_norm", self.head_size) for part in "qk")
