"""A model as it is stored, whatever the file format."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.events import SetupError

FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True, eq=False)
class Tensor:
    """`read` maps the bytes anew on each call, so that they leave memory as soon as the caller is done."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.uint8]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def floats(self) -> NDArray[np.float32]:
        data = np.array(self.read())
        if self.dtype == "BF16":
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return data.view(np.float16 if self.dtype == "F16" else np.float32).astype(np.float32).reshape(self.shape)


def mapped(path: Path, offset: int, size: int) -> Callable[[], NDArray[np.uint8]]:
    return lambda: np.asarray(np.memmap(path, np.uint8, "r", offset, (size,)))


@dataclass(frozen=True)
class Checkpoint:
    """Settings and tensors go by the names that transformers gives them."""

    name: str
    path: Path
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    tokenizer_json: str
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # "default", and perhaps "tool_use"
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # bos_token and the like
    end_tokens: tuple[int, ...] = ()
    generation: Mapping[str, Any] = field(default_factory=dict)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise SetupError(f"{self.name} is incomplete: it has no tensor {name}")
        if tensor.shape != shape:
            raise SetupError(f"{self.name} does not match its config: {name} is {tensor.shape}, not {shape}")
        if tensor.dtype not in FLOAT_BYTES:
            raise SetupError(f"{self.name} holds {tensor.dtype} weights, which are not supported; use bf16, f16 or f32")
        return tensor

    def count(self, key: str, default: int | None = None) -> int:
        """A setting that has to be a positive whole number."""
        value = self.config.get(key)
        value = default if value is None else value
        if type(value) is not int or not 0 < value < 2**31:
            raise SetupError(f"{self.name}: {key} in the config must be a positive whole number, not {value!r}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.config.get(key)
        if value is not None and (not isinstance(value, int | float) or not 0 < value < math.inf):
            raise SetupError(f"{self.name}: {key} in the config must be a positive number, not {value!r}")
        return float(default if value is None else value)

    def require(self, key: str, *supported: object) -> None:
        """Refuses a setting that would change the model's arithmetic in a way that we do not implement."""
        if (value := self.config.get(key)) is not None and value not in supported:
            raise SetupError(f"{self.name}: the config's {key}={value!r} is not supported")
