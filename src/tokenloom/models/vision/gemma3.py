"""Gemma 3: an image is stretched to one square, whose tokens all see each other."""

import math
from typing import Any, ClassVar

from PIL import Image

from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import GivenRows, Graph, Linear, RMSNorm
from tokenloom.models.vision.model import Layout, Rows, Size, Tile
from tokenloom.models.vision.towers import SiglipModel


class Gemma3(SiglipModel):
    model_types = ("gemma3",)
    projector_types = ("gemma3",)
    text_types = ("gemma3_text",)
    tensor_names = (
        *SiglipModel.tower_names,
        (r"^(model\.)?multi_modal_projector\.mm_", "mm."),
        (r"^mm\.input_projection_weight", "mm.input_projection.weight"),
    )
    processor_defaults: ClassVar[dict[str, Any]] = {"resample": Image.Resampling.BILINEAR}
    placeholder = "<start_of_image>"
    image_token = "<image_soft_token>"
    closing_token = "<end_of_image>"
    is_bidirectional = True

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        super().__init__(model, text, width)
        self.processor.require("do_pan_and_scan", False)
        if model.is_gguf:
            self.merge_size = model.count("scale_factor", 4)
        else:
            self.merge_size = self.patches_on_a_side // math.isqrt(model.count("mm_tokens_per_image", 256))
        self._tile = Tile(self.tokens_on_a_side(), self.tokens_on_a_side())
        self.budgets = dict.fromkeys(("low", "auto", "high"), self._tile.num_tokens)

        size = self.hidden_size
        offset = 0.0 if model.is_gguf else 1.0  # the norm multiplies by 1 + weight, and the converter has added the 1
        weight = model.tensor("mm.soft_emb_norm.weight", size)
        norm = RMSNorm("normed", "merged", weight, model.number("layer_norm_eps", 1e-6), offset)
        matrix = model.tensor("mm.input_projection.weight", size, width).transposed()
        projection = Linear({"embeddings": matrix}, "normed", exact=True)
        self.projector = Graph([GivenRows("merged", size), norm, projection], "embeddings", None, context=1)

    def layout(self, size: Size, max_tokens: int) -> Layout:
        texts = (f"\n\n{self.placeholder}", f"{self.closing_token}\n\n")
        return Layout((Size(self.image_size, self.image_size),), (self._tile,), texts)

    def merge(self, rows: Rows) -> Rows:
        means: Rows = rows.reshape(-1, self.merge_size**2, self.hidden_size).mean(axis=1)
        return means
