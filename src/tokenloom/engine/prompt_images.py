"""Where a prompt's images lie, and what that does to its positions."""

import hashlib
import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_SIGN_BIT = -1 << 63


class PlacedTile(NamedTuple):
    """Consecutive tokens that stand for a grid, row by row."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


class PlacedImage(NamedTuple):
    """One image of a prompt. There may be text between its tiles."""

    key: bytes  # equal only for images that give the same embeddings
    tiles: Sequence[PlacedTile]
    cut: Callable[[], Sequence[Any]]  # gives each tile's pixels. It is slow, and any thread may call it.

    @property
    def start(self) -> int:
        return self.tiles[0].start

    @property
    def end(self) -> int:
        return self.tiles[-1].end


class PromptImages:
    """All of one prompt's images, in order. It never changes."""

    def __init__(self, images: Sequence[PlacedImage], has_mrope: bool, is_bidirectional: bool) -> None:
        self.images = images
        self._has_mrope = has_mrope
        self._is_bidirectional = is_bidirectional
        self._ends = [image.end for image in images]
        self._tiles = [tile for image in images for tile in image.tiles]
        self._starts = [tile.start for tile in self._tiles]
        # With M-RoPE a tile takes only as many positions as its longer side, so all that follows it lags.
        self._lags = [0]
        for tile in self._tiles:
            self._lags.append(self._lags[-1] + tile.rows * tile.columns - max(tile.rows, tile.columns))

    def keyed(self, tokens: list[int]) -> list[int]:
        """The prompt as the prefix cache knows it: each row of an image is a negative number, drawn from its key."""
        keyed = list(tokens)
        for image in self.images:
            for index, tile in enumerate(image.tiles):
                count = tile.end - tile.start
                drawn = hashlib.shake_256(b"%d:%b" % (index, image.key)).digest(8 * count)
                keyed[tile.start : tile.end] = [number | _SIGN_BIT for number in struct.unpack(f"<{count}q", drawn)]
        return keyed

    def next_image(self, position: int) -> PlacedImage | None:
        """The first that has rows at this position or later."""
        index = bisect_right(self._ends, position)
        return self.images[index] if index < len(self.images) else None

    def block_at(self, position: int) -> range:
        """The rows that have to be computed in one step with this one, since they see each other."""
        index = bisect_right(self._starts, position) - 1
        if self._is_bidirectional and index >= 0 and position < self._tiles[index].end:
            return range(self._tiles[index].start, self._tiles[index].end)
        return range(position, position + 1)

    def blocks(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Those of more than one row that reach into these positions."""
        tiles = self._tiles if self._is_bidirectional else []
        return [(tile.start, tile.end) for tile in tiles if tile.start < stop and start < tile.end]

    def rope_positions(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """In time, down and across. There are none if each is just the token's position."""
        return [self._rope_position(position) for position in range(start, stop)] if self._has_mrope else []

    def _rope_position(self, position: int) -> tuple[int, int, int]:
        count = bisect_right(self._starts, position)
        if count == 0 or position >= self._tiles[count - 1].end:
            lagging = position - self._lags[count]
            return lagging, lagging, lagging
        tile = self._tiles[count - 1]
        first = tile.start - self._lags[count - 1]
        row, column = divmod(position - tile.start, tile.columns)
        return first, first + row, first + column
