"""Mistral: Llama, with a sliding window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Llama


class Mistral(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096}

    def window(self, index: int) -> int:
        return self.window_if(index, True)
