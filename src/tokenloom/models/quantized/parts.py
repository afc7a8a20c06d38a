"""A folder's tensors, while a reader takes the parts of each matrix out and puts the whole back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor

SCALE_TYPES = ("F16", "BF16", "F32")
_INSTEAD = "use the original safetensors model, or one in GGUF, GPTQ, AWQ, FP8, compressed-tensors, EXL2 or EXL3"


class Parts:
    """Its errors are one line that names the model and the tensor."""

    def __init__(
        self, model_name: str, method: str, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> None:
        self.settings = settings
        self.tensors = dict(tensors)
        self._model_name = model_name
        self._method = method

    def prefixes(self, ending: str) -> list[str]:
        """The names that have this ending, without it."""
        return [name.removesuffix(ending) for name in self.tensors if name.endswith(ending)]

    def take(self, name: str, dtypes: tuple[str, ...], *shape: int | None) -> Tensor:
        """Takes out a tensor that has to exist, in one of these types and this shape. None is any size but 0."""
        tensor = self.take_any_shape(name, dtypes)
        sizes = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or any(wanted not in (None, size) for size, wanted in sizes):
            raise self.corrupt(name, f"has the shape {tensor.shape}, which does not fit the rest of its matrix")
        return tensor

    def take_any_shape(self, name: str, dtypes: tuple[str, ...]) -> Tensor:
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            raise SetupError(f"{self._model_name} is incomplete: it has no tensor {name}")
        if tensor.dtype not in dtypes:
            raise self.corrupt(name, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
        if tensor.size == 0:
            raise self.corrupt(name, "is empty")
        return tensor

    def optional(self, name: str, dtypes: tuple[str, ...], *shape: int | None) -> Tensor | None:
        return self.take(name, dtypes, *shape) if name in self.tensors else None

    def put(self, tensor: Tensor) -> None:
        self.tensors[tensor.name] = tensor

    def group_size(self, name: str, size: int, groups: int, stated: Any) -> int:
        """How many of `size` weights share each of a tensor's scales.

        That is as the config has stated, which a last group may fall short of. Single matrices may have their own.
        """
        if type(stated) is int and stated > 0 and math.ceil(size / stated) == groups:
            return min(stated, size)
        if size % groups:
            raise self.corrupt(name, f"has {groups} scales for {size} weights")
        return size // groups

    def finite(self, name: str, scales: NDArray[Any]) -> NDArray[np.float32]:
        """The scales. One that is not a number would make every logit so."""
        if not np.isfinite(scales).all():
            raise self.corrupt(name, "has a scale that is not a finite number")
        return np.asarray(scales, np.float32)

    def corrupt(self, name: str, problem: str) -> SetupError:
        return SetupError(f"{self._model_name} is corrupt: {name} {problem}")

    def unsupported(self, variant: str) -> SetupError:
        kind = f"{self._method[:40]} {variant[:80]}".strip()
        return SetupError(f"{self._model_name} is quantized with {kind}, which is not supported; {_INSTEAD}")
