"""Phi-3 and Phi-4: Mistral, with neighbouring matrices stored as one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Steps
from tokenloom.models.architectures.mistral import Mistral
from tokenloom.models.graph import Linear


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5}

    def queries_keys_values(self, name: str, sizes: dict[str, int]) -> Steps:
        yield self._split(f"{name}.qkv_proj", sizes)

    def gate_and_up(self, name: str, inner: int) -> Steps:
        yield self._split(f"{name}.gate_up_proj", {"gate": inner, "up": inner})

    def _split(self, name: str, sizes: dict[str, int]) -> Linear:
        joined, targets, start = self.tensor(f"{name}.weight", sum(sizes.values()), self.width), {}, 0
        for part, size in sizes.items():
            targets[part] = joined.rows(start, size)
            start += size
        return Linear(targets, "normed")
