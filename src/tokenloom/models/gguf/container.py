"""The file format. Every count and offset is held to the file's real size before anything is allocated for it.

The gguf package's own reader trusts those counts, and takes seconds over a large vocabulary.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Tensor, mapped

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_ITEMS, _MOST_BYTES = 1 << 23, 1 << 28  # in one array, and in one string


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.at = 0
        self._data = data

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self._data, self.at)
        self.at += count * struct.calcsize(code)
        return values

    def count(self, most: int = _MOST_ITEMS) -> int:
        value: int = self.numbers("Q")[0]
        if value > min(most, len(self._data) - self.at):
            raise ValueError(f"it claims {value} items where {len(self._data) - self.at} bytes are left")
        return value

    def string(self) -> str:
        length = self.count(_MOST_BYTES)
        self.at += length
        return self._data[self.at - length : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_SCALARS[kind])[0]
        kind, count = self.numbers("I")[0], self.count()
        return (
            list(self.numbers(_SCALARS[kind], count)) if kind in _SCALARS else [self.value(kind) for _ in range(count)]
        )


def read_parts(path: Path) -> tuple[Path, dict[str, Any], dict[str, Tensor]]:
    """The first part of the model that this file belongs to, its metadata, and every part's tensors."""
    found = PART.search(path.name)
    count = max(int(found[2]), 1) if found else 1
    paths = [path.with_name(PART.sub(f"-{number:05}-of-{count:05}", path.name)) for number in range(1, count + 1)]
    metadata, tensors = read_file(paths[0])
    if metadata.get("split.count", 1) not in (0, count):
        raise SetupError(f"{path} is one of {metadata['split.count']} parts; they must keep their -0000N-of- names")
    for other in paths[1:]:
        tensors |= read_file(other)[1]
    return paths[0], metadata, tensors


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SetupError(f"{path} is not a GGUF file (is it a Git LFS pointer, or a failed download?)")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read(path, _Cursor(data), len(data))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, struct.error, RecursionError) as error:
        cause = "its header ends early" if isinstance(error, struct.error) else error
        raise SetupError(f"{path} is truncated or corrupt: {cause}") from None


def _read(path: Path, cursor: _Cursor, size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if (version := cursor.numbers("I", 2)[1]) not in (2, 3):
        raise SetupError(f"{path} is GGUF version {version}; only 2 and 3, little-endian, are supported")
    tensor_count, entries = cursor.count(1 << 20), cursor.count(1 << 20)
    metadata = {cursor.string(): cursor.value(cursor.numbers("I")[0]) for _ in range(entries)}
    listed = []
    for _ in range(tensor_count):
        name, dimensions = cursor.string(), cursor.numbers("I")[0]
        if not 1 <= dimensions <= 4:
            raise ValueError(f"a tensor claims {dimensions} dimensions")
        listed.append((name, cursor.numbers("Q", dimensions)[::-1], cursor.numbers("I")[0], cursor.numbers("Q")[0]))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start, tensors = -(-cursor.at // alignment) * alignment, {}
    for name, shape, code, offset in listed:
        kind = GGMLQuantizationType(code)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        length = math.prod(shape) // block * block_bytes
        if shape[-1] % block or length == 0 or start + offset + length > size:
            raise ValueError(f"the tensor {name[:80]!r} of shape {shape} does not fit in its {size} bytes")
        tensors[name] = Tensor(name, kind.name, shape, mapped(path, start + offset, length))
    return metadata, tensors
