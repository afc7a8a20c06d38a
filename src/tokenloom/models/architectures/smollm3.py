"""SmolLM3: Llama, with no positions in every few layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.models.architectures.llama import Llama
from tokenloom.models.rope import RopeParameters


class SmolLM3(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"rope_theta": 2e6, "tie_word_embeddings": True}

    def rope(self, index: int) -> RopeParameters | None:
        rotates = self.listed("no_rope_layers", index)  # despite its name, 1 means that the layer has them
        if rotates is None:
            rotates = (index + 1) % self.model.count("no_rope_layer_interval", 4)
        return super().rope(index) if rotates else None

    def window(self, index: int) -> int:
        return self.window_if(index, bool(self.model.config.get("use_sliding_window")) and self.rope(index) is None)
