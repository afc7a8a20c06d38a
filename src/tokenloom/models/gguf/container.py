"""The file format. Every count and offset is held to the file's real size before anything is allocated for it.

The gguf package's own reader trusts those counts, and takes seconds over a large vocabulary.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor
from tokenloom.models.gguf.tensor_types import DROPPED_TYPES, TYPES
from tokenloom.models.weight_file import WeightFile

_BUFFER_BYTES = 1 << 20
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_STRING = 8
_ARRAY = 9
_MOST_ITEMS = 1 << 23  # in one array
_MOST_BYTES = 1 << 28  # in one string


class _Cursor:
    """Reads a header from front to back."""

    def __init__(self, file: WeightFile) -> None:
        self.at = 0
        self._file = file
        self._buffer = b""
        self._buffer_start = 0

    def take(self, size: int) -> bytes:
        start = self.at - self._buffer_start
        if start + size > len(self._buffer):
            left = self._file.size - self.at
            if size > left:
                raise ValueError("its header ends early")
            self._buffer = self._file.read(self.at, min(max(size, _BUFFER_BYTES), left)).tobytes()
            self._buffer_start = self.at
            start = 0
        self.at += size
        return self._buffer[start : start + size]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def count(self, most: int = _MOST_ITEMS) -> int:
        value = int.from_bytes(self.take(8), "little")
        left = self._file.size - self.at
        if value > min(most, left):
            raise ValueError(f"it claims {value} items where {left} bytes are left")
        return value

    def string(self) -> str:
        return self.take(self.count(_MOST_BYTES)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so those that lie in the buffer are cut from it directly."""
        found: list[str] = []
        while len(found) < count:
            found.append(self.string())  # which refills the buffer
            buffer = self._buffer
            start = self.at - self._buffer_start
            last = len(buffer) - _LENGTH.size
            for _ in range(count - len(found)):
                if start > last or (end := start + _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]) > len(buffer):
                    break
                found.append(buffer[start + _LENGTH.size : end].decode("utf-8", "replace"))
                start = end
            self.at = self._buffer_start + start
        return found

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_SCALARS[kind])[0]
        kind = self.numbers("I")[0]
        count = self.count()
        if kind == _STRING:
            return self.strings(count)
        return (
            list(self.numbers(_SCALARS[kind], count)) if kind in _SCALARS else [self.value(kind) for _ in range(count)]
        )


def read_parts(files: Sequence[WeightFile]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The first file's metadata, and the tensors of all."""
    metadata, tensors = _read_file(files[0])
    if (count := metadata.get("split.count", 1)) not in (0, len(files)):
        raise SetupError(f"{files[0].path} is one of {count} parts; they must keep their -0000N-of- names")
    for other in files[1:]:
        tensors |= _read_file(other)[1]
    return metadata, tensors


def _read_file(file: WeightFile) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if file.read(0, min(file.size, 4)).tobytes() != b"GGUF":
        raise SetupError(f"{file.path} is not a GGUF file (is it a Git LFS pointer, or a failed download?)")
    try:
        return _read_header(file)
    except (ValueError, KeyError, RecursionError) as error:
        raise SetupError(f"{file.path} is truncated or corrupt: {error}") from None


def _read_header(file: WeightFile) -> tuple[dict[str, Any], dict[str, Tensor]]:
    cursor = _Cursor(file)
    if (version := cursor.numbers("I", 2)[1]) not in (2, 3):
        raise SetupError(f"{file.path} is GGUF version {version}; only 2 and 3, little-endian, are supported")
    tensor_count = cursor.count(1 << 20)
    entries = cursor.count(1 << 20)
    metadata = {cursor.string(): cursor.value(cursor.numbers("I")[0]) for _ in range(entries)}
    listed = []
    for _ in range(tensor_count):
        name = cursor.string()
        dimensions = cursor.numbers("I")[0]
        if not 1 <= dimensions <= 4:
            raise ValueError(f"a tensor claims {dimensions} dimensions")
        listed.append((name, cursor.numbers("Q", dimensions)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = -(-cursor.at // alignment) * alignment
    tensors = {}
    for name, shape, code, offset in listed:
        if code in DROPPED_TYPES:
            raise SetupError(f"{file.path} is in {DROPPED_TYPES[code]}, which llama.cpp has dropped; use its Q4_0 file")
        # How long a tensor of an unknown type is, is unknown too. A newer libllama may still run it.
        dtype, block, block_bytes = TYPES.get(code, (f"the unknown GGUF type {code}", 1, 0))
        length = math.prod(shape) // block * block_bytes
        if shape[-1] % block or 0 in shape or max(shape) >= 2**31 or start + offset + length > file.size:
            raise ValueError(f"the tensor {name[:80]!r} of shape {shape} does not fit in its {file.size} bytes")
        tensors[name] = Tensor(name, dtype, shape, file.read, start + offset, length)
    return metadata, tensors
