"""A model as it is stored, whatever the file format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom._kernels import Format, dequantize, stored_row_bytes
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.grids import grid_of
from tokenloom.models.weight_file import WeightFile
from tokenloom.thread_pool import pool_turn

FLOATS = ("F32", "F16", "BF16")
_MAX_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor as it is stored. Its bytes are read anew on each use, so they leave memory when the caller is done."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    source: Callable[[int, int], NDArray[np.uint8]]  # from an offset and a size to those bytes
    offset: int
    num_bytes: int
    whole_rows: int = 0  # if it is cut from a larger tensor of that name, that one's rows
    picked_rows: Sequence[int] = ()  # and which of them it has
    origin: str = ""  # the format that `source` decodes, such as GPTQ
    input_order: Callable[[], NDArray[np.int32]] | None = None  # each stored column's input, if they are out of order
    trimmed: "Callable[[tuple[int, ...]], Tensor | None] | None" = None  # in a shape that it may have been padded from

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> NDArray[np.uint8]:
        return self.source(self.offset, self.num_bytes)

    def rows(self, start: int, count: int) -> "Tensor":
        """A slice of the first dimension."""
        row_bytes = self.num_bytes // self.shape[0]
        return replace(
            self,
            shape=(count, *self.shape[1:]),
            offset=self.offset + start * row_bytes,
            num_bytes=count * row_bytes,
            whole_rows=self.whole_rows or self.shape[0],
            picked_rows=(self.picked_rows or range(self.shape[0]))[start : start + count],
        )

    def take_rows(self, indices: Sequence[int]) -> "Tensor":
        """Rows in any order. Unless they are a plain range, each read goes through the whole tensor."""
        if isinstance(indices, range) and indices.step == 1:
            return self.rows(indices.start, len(indices))

        def gather() -> NDArray[np.uint8]:
            return self.read().reshape(self.shape[0], -1).take(indices, axis=0)

        picked = [self.picked_rows[index] for index in indices] if self.picked_rows else indices
        return replace(self.rows(0, len(indices)), source=_slicing(gather), offset=0, picked_rows=picked)

    def unstack(self) -> list["Tensor"]:
        """The matrices of a stack."""
        rows = (self.rows(index, 1) for index in range(self.shape[0]))
        return [replace(row, shape=self.shape[1:], whole_rows=0, picked_rows=()) for row in rows]

    def transposed(self) -> "Tensor":
        """Quantized blocks run along rows, so a quantized matrix becomes floats."""
        outputs, inputs = self.shape
        if self.dtype not in FLOATS or self.origin:
            return replace(computed(self.name, (inputs, outputs), lambda: self.floats().T), origin=self.origin)
        element = np.uint32 if self.dtype == "F32" else np.uint16
        source = _slicing(lambda: self.read().view(element).reshape(self.shape).T)
        return Tensor(self.name, self.dtype, (inputs, outputs), source, 0, self.num_bytes)

    def floats(self) -> NDArray[np.float32]:
        if self.dtype not in Format.__members__ or not stored_row_bytes(
            Format[self.dtype], self.shape[-1] if self.shape else 1
        ):
            raise SetupError(f"the tensor {self.name} of shape {self.shape} cannot be read in {self.dtype}")
        data = self.read()
        if self.dtype not in FLOATS:
            values = np.empty((self.size // self.shape[-1], self.shape[-1]), np.float32)
            grid = grid_of(self.dtype)
            with pool_turn() as pool:
                dequantize(pool, data, Format[self.dtype], grid, values)
            if self.input_order is not None:
                values = values.take(np.argsort(self.input_order()), axis=1)
            return values.reshape(self.shape)
        if self.dtype == "BF16":
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return data.view(np.float16 if self.dtype == "F16" else np.float32).astype(np.float32).reshape(self.shape)


def computed(name: str, shape: tuple[int, ...], compute: Callable[[], NDArray[Any]]) -> Tensor:
    """A tensor of floats that is worked out whenever it is read, so that making it reads nothing."""
    return Tensor(name, "F32", shape, _slicing(lambda: compute().astype(np.float32)), 0, 4 * math.prod(shape))


def _slicing(make: Callable[[], NDArray[Any]]) -> Callable[[int, int], NDArray[np.uint8]]:
    return lambda offset, size: np.ascontiguousarray(make()).ravel().view(np.uint8)[offset : offset + size]


@dataclass(frozen=True)
class Checkpoint:
    """Settings and tensors go by the names that transformers gives them."""

    name: str
    path: Path
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    files: tuple[WeightFile, ...]
    tokenizer_json: str
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # "default", and perhaps "tool_use"
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like
    end_tokens: tuple[int, ...] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # more defaults, by the names that requests use
    template_prelude: str = ""  # Jinja that goes before any chat template
    is_gguf: bool = False
    unknown_gguf_keys: tuple[str, ...] = ()  # of its architecture, so they may well change the arithmetic
    foreign_tokenizer: str = ""  # the kind of tokenizer, if it is one that only libllama can run
    wanted_context: int | None = None  # some models rotate differently when a long context is asked for
    projectors: Callable[[], Sequence[Path]] = tuple  # gets the mmproj files that may be its own, the likeliest first

    def with_config(self, defaults: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> "Checkpoint":
        return replace(self, config={**defaults, **self.config, **(overrides or {})})

    def renamed(self, rename: Callable[[str], str]) -> "Checkpoint":
        tensors = {(name := rename(old)): replace(tensor, name=name) for old, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def has(self, layer: int, name: str) -> bool:
        """Whether a layer has this tensor."""
        return f"model.layers.{layer}.{name}" in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor that has to exist, in this shape and in a type that we can read."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise SetupError(f"{self.name} is incomplete: it has no tensor {name}")
        if tensor.dtype not in Format.__members__:
            if self.is_gguf:
                raise UnsupportedError(f"{self.name}: the native backend lacks the type of {name}, {tensor.dtype}")
            raise SetupError(f"{self.name} holds {name} in {tensor.dtype}, which no quantization_config accounts for")
        if tensor.shape != shape:
            trimmed = tensor.trimmed(shape) if tensor.trimmed else None
            if trimmed is None:
                raise SetupError(f"{self.name} does not match its config: {name} is {tensor.shape}, not {shape}")
            return replace(trimmed, name=name)
        return tensor

    def count(self, key: str, default: int | None = None) -> int:
        """A setting that has to be a positive whole number."""
        value = self.config.get(key)
        value = default if value is None else value
        if type(value) is not int or not 0 < value < 2**31:
            raise SetupError(f"{self.name}: {key} in the config must be a positive whole number, not {value!r}")
        return value

    def count_or_zero(self, key: str) -> int:
        """A whole number that may be 0, or missing."""
        return self.count(key) if self.config.get(key) else 0

    def layer_count(self, key: str, layer: int) -> int:
        """As `count`, for a setting that may have an entry for each layer."""
        value = self.config.get(key)
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        return self.with_config({}, {key: value}).count(key)

    def common_count(self, key: str) -> int:
        """As `count`. A GGUF file may have an entry for each layer, which is 0 where the setting does not apply."""
        value = self.config.get(key)
        sizes = set(map(repr, value)) - {"0"} if isinstance(value, list) else None
        if sizes is None:
            return self.count(key)
        if len(sizes) > 1:
            raise UnsupportedError(f"{self.name}: a different {key} in each layer is not supported")
        return self.with_config({}, {key: next((size for size in value or () if size), 1)}).count(key)

    def number(self, key: str, default: float) -> float:
        value = self.config.get(key)
        if value is not None and (not isinstance(value, int | float) or not 0 < value <= _MAX_FLOAT):
            raise SetupError(f"{self.name}: {key} in the config must be a positive number, not {value!r}")
        return float(default if value is None else value)

    def require(self, key: str, *supported: object) -> None:
        """Refuses a setting that would change the model's arithmetic in a way that we do not implement."""
        if (value := self.config.get(key)) is not None and value not in supported:
            raise UnsupportedError(f"{self.name}: the config's {key}={value!r} is not supported")
