"""The part of a model that sees, as each family describes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Graph, KVCache

Detail = Literal["low", "auto", "high"]
Pixels = NDArray[np.uint8]  # [row, column, channel]
Rows = NDArray[np.float32]
Places = NDArray[np.intp]  # each patch's row, or each one's column


class Size(NamedTuple):
    """In pixels, in Pillow's order."""

    width: int
    height: int


class Tile(NamedTuple):
    """What the tower reads at once: a whole image, or a part of one. It becomes a grid of tokens."""

    rows: int
    columns: int

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class Layout(NamedTuple):
    """How one image is shown to the model."""

    sizes: tuple[Size, ...]  # it is resized to each in turn
    tiles: tuple[Tile, ...]
    texts: tuple[str, ...]  # in the prompt, before each tile and after the last

    @property
    def num_tokens(self) -> int:
        return sum(tile.num_tokens for tile in self.tiles)


class VisionModel(ABC):
    """A tile is cut into patches, which go through the `tower`. Squares of them are then merged into one row each, and
    the `projector` turns those into embeddings of the text model.

    A subclass is made from a checkpoint whose tensors have the names that llama.cpp gives them, and from the text
    model's. It reads no weights, and raises a SetupError for what it would compute wrongly. Any thread may use it.
    """

    model_types: ClassVar[tuple[str, ...]]  # of the whole model, in config.json
    projector_types: ClassVar[tuple[str, ...]]  # in an mmproj file
    text_types: ClassVar[tuple[str, ...]]
    tensor_names: ClassVar[Sequence[tuple[str, str]]]  # substitutions that turn transformers' names into llama.cpp's
    processor_defaults: ClassVar[dict[str, Any]]
    placeholder: ClassVar[str]  # what the chat template writes for an image
    image_token: ClassVar[str]  # what stands for each of an image's rows in a list of tokens
    closing_token: ClassVar[str]  # a vocabulary that lacks it was not trained with images

    tower: Graph  # its given rows are those of `patches`
    projector: Graph
    patch_size: int  # pixels along a side
    merge_size: int  # patches along a token's side
    budgets: dict[Detail, int]  # the most tokens that an image becomes, unless the operator says otherwise
    has_mrope = False  # an image's tokens have positions down and across
    is_bidirectional = False  # they see each other, in the layers for which `sees_ahead` holds
    channels_first = True  # in a patch's values

    def __init__(self, model: Checkpoint, text: Checkpoint, width: int) -> None:
        """`width` is that of the text model's embeddings."""
        self.processor = replace(model, config=self.processor_defaults | model.config["processor"])
        self.processor.require("do_resize", True)
        self.processor.require("resample", *Image.Resampling)
        self._levels = _levels(self.processor)

    @abstractmethod
    def layout(self, size: Size, max_tokens: int) -> Layout:
        """It has more tokens than that only if the family can do with no fewer."""

    @abstractmethod
    def learned_positions(self, rows: Places, columns: Places) -> Rows:
        """What is added to each patch's embedding."""

    def largest_tile(self, max_tokens: int) -> int:
        """The most tokens that a tile of any image has."""
        return max_tokens

    def merge(self, rows: Rows) -> Rows:
        """From the tower's result to the projector's input."""
        return rows.reshape(len(rows) // self.merge_size**2, -1)

    def sees_ahead(self, cache: KVCache) -> bool:
        return self.is_bidirectional

    def rope_axes(self, num_frequencies: int) -> tuple[int, ...]:
        """For the text model's RoPE."""
        return ()

    def cut(self, image: Image.Image, layout: Layout) -> list[Pixels]:
        """An RGB image's tiles."""
        return [np.asarray(self._resized(image, layout.sizes))]

    def patches(self, tile: Pixels) -> tuple[Rows, Places, Places]:
        """For each patch its values and then its learned position; and where each lies.

        Those that are merged into one token follow each other.
        """
        patch, merge = self.patch_size, self.merge_size
        down, across = (side // (patch * merge) for side in tile.shape[:2])
        tile = tile[: down * merge * patch, : across * merge * patch]
        values = self._levels[tile, np.arange(3)].reshape(down, merge, patch, across, merge, patch, 3)
        values = values.transpose(0, 3, 1, 4, *((6, 2, 5) if self.channels_first else (2, 5, 6)))
        places = np.indices((down * merge, across * merge)).reshape(2, down, merge, across, merge)
        rows, columns = places.swapaxes(2, 3).reshape(2, -1)
        return np.hstack([values.reshape(len(rows), -1), self.learned_positions(rows, columns)]), rows, columns

    def _resized(self, image: Image.Image, sizes: Sequence[Size]) -> Image.Image:
        for size in sizes:
            image = image.resize(size, self.processor.config["resample"])
        return image


def _levels(processor: Checkpoint) -> Rows:
    """[byte, channel]: the value that the tower is given."""
    levels = np.arange(256.0).repeat(3).reshape(256, 3)
    if processor.config.get("do_rescale", True):
        levels *= processor.number("rescale_factor", 1 / 255)
    if not processor.config.get("do_normalize", True):
        return levels.astype(np.float32)
    try:
        mean, deviation = (np.array(processor.config.get(key, 0.5), np.float32) for key in ("image_mean", "image_std"))
        with np.errstate(all="raise"):
            return (levels.astype(np.float32) - mean) / deviation
    except (ValueError, TypeError, FloatingPointError):
        raise SetupError(f"{processor.name}: image_mean and image_std need a number for each channel") from None
