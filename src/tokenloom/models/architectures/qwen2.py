"""Qwen 2 and 2.5: Llama, with biases (which it finds by itself) and perhaps a window in the later layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Llama


class Qwen2(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"sliding_window": 4096, "max_window_layers": 28}

    def window(self, index: int) -> int:
        config = self.model.config
        return self.window_if(index, index >= config["max_window_layers"]) if config.get("use_sliding_window") else 0
