"""SmolVLM and Idefics3: an image is cut into square tiles, and after those comes the whole of it as one more."""

from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from tokenloom.errors import UnsupportedError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import GivenRows, Graph, Linear
from tokenloom.models.vision.model import Layout, Pixels, Size, Tile
from tokenloom.models.vision.towers import SiglipModel

_FENCE = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # whatever the config says, as in transformers


class Idefics3(SiglipModel):
    model_types = ("idefics3", "smolvlm")
    projector_types = ("idefics3",)
    text_types = ("llama",)
    tensor_names = (*SiglipModel.tower_names, (r"^model\.connector\.modality_projection\.proj", "mm.model.fc"))
    processor_defaults: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.LANCZOS}
    tower_defaults = SiglipModel.tower_defaults | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    placeholder = image_token = "<image>"
    closing_token = _FENCE

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        self.merge_size = model.count("scale_factor", 2)
        self._tile = Tile(self.tokens_on_a_side(), self.tokens_on_a_side())
        if self._edge("max_image_size", self.image_size) != self.image_size:
            raise UnsupportedError(f"{model.name}: tiles of another size than the tower's are not supported")
        self._longest_edge = min(self._edge("size", 4 * self.image_size), _LONGEST_EDGE)
        self._splits = self.processor.config.get("do_image_splitting", True)
        inputs = self.hidden_size * self.merge_size**2
        projection = Linear({"embeddings": model.tensor("mm.model.fc.weight", width, inputs)}, "merged", exact=True)
        self.projector = Graph([GivenRows("merged", inputs), projection], "embeddings", None, context=1)
        most = self._within(Size(1, 1), self._longest_edge).num_tokens
        self.budgets = {"low": self._tile.num_tokens, "auto": most, "high": most}

    def layout(self, size: Size, max_tokens: int) -> Layout:
        shorter = range((self._longest_edge - 1) // self.image_size * self.image_size, 0, -self.image_size)
        layouts = [self._within(size, edge) for edge in (self._longest_edge, *shorter)]
        return next((layout for layout in layouts if layout.num_tokens <= max_tokens), layouts[-1])

    def cut(self, image: Image.Image, layout: Layout) -> list[Pixels]:
        side = self.image_size
        image = self._resized(image, layout.sizes)
        pixels = np.asarray(image)
        if len(layout.tiles) == 1:
            return [pixels]
        corners = product(range(0, image.height, side), range(0, image.width, side))
        parts = [pixels[top : top + side, left : left + side] for top, left in corners]
        return [*parts, np.asarray(self._resized(image, [Size(side, side)]))]

    def _within(self, size: Size, longest_edge: int) -> Layout:
        """The image is scaled until that is its longer side, and then stretched to fill whole tiles."""
        side = self.image_size
        scaled = _scaled(size, longest_edge, step=2, least=1)
        filled = (
            _scaled(scaled, -(-longest_edge // side) * side, step=side, least=side)
            if self._splits
            else Size(side, side)
        )
        texts = [""]
        if filled != (side, side):
            for row in range(filled.height // side):
                for column in range(filled.width // side):
                    texts[-1] += f"{_FENCE}<row_{row + 1}_col_{column + 1}>"
                    texts.append("")
                texts[-1] += "\n"
            texts[-1] += "\n"
        texts[-1] += f"{_FENCE}<global-img>"
        return Layout((scaled, filled), (self._tile,) * len(texts), (*texts, _FENCE))

    def _edge(self, key: str, default: int) -> int:
        stated = self.processor.config.get(key)
        return replace(self.processor, config=stated if isinstance(stated, dict) else {}).count("longest_edge", default)


def _scaled(size: Size, longer: int, step: int, least: int) -> Size:
    """The shorter side keeps the proportions, and is rounded up to a multiple of `step`."""
    ratio = size.width / size.height
    shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
    shorter = max(-(-shorter // step) * step, least)
    return Size(longer, shorter) if ratio >= 1 else Size(shorter, longer)
