"""A vision tower on our own kernels."""

from collections.abc import Callable

import numpy as np

from tokenloom.backends.encoder import Encoder, EncoderInput, Kernels, Sliced
from tokenloom.backends.weight_cache import PackedFile
from tokenloom.errors import EngineError
from tokenloom.models.vision.model import Pixels, Rows, VisionModel


class VisionTower:
    """One thread at a time may use it, for one tile at a time."""

    def __init__(
        self,
        model: VisionModel,
        kernels: Kernels,
        progress: Callable[[float], None] = lambda share: None,
        packed_file: PackedFile | None = None,
    ) -> None:
        self._model = model
        self._tower = Encoder(model.tower, kernels, progress, packed_file)
        self._projector = Encoder(model.projector, kernels)
        self.description = self._tower.description
        self.mapped_bytes = self._tower.mapped_bytes

    def encode(self, tile: Pixels) -> Sliced[Rows]:
        """An embedding for each of its tokens."""
        given, rows, columns = self._model.patches(tile)
        places = [(0, row, column) for row, column in zip(rows.tolist(), columns.tolist(), strict=True)]
        work = self._tower.run([EncoderInput([0] * len(places), len(places), places)], given)
        del given  # it is large, and the kernels take a copy
        merged = self._model.merge((yield from work))
        embeddings = yield from self._projector.run_on_rows(merged)
        if not np.isfinite(embeddings).all():
            raise EngineError("the vision tower has given values that are not finite; its weights may be corrupt")
        return np.ascontiguousarray(embeddings)
