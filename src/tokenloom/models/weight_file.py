"""A file of weights, read so that nothing that happens to it can end the process or mix two versions."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.errors import SetupError

_BYTES_HASHED_AT_ONCE = 1 << 20


class WeightFile:
    """The file is opened once and copied from, never mapped. Any thread may read it.

    So one that is replaced or deleted goes on giving its old contents, and one that is truncated or written over
    gives a SetupError where a mapping would give SIGBUS. It is closed when its last tensor is dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb")
        except FileNotFoundError:
            raise SetupError(f"{path} is missing") from None
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        status = os.fstat(self._file.fileno())
        self._version = version_of(status)
        self._digest: str | None = None
        self.size = status.st_size
        self.identity = (str(path.resolve()), *self._version, status.st_ctime_ns)  # it changes if the contents do

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """A copy of exactly these bytes, as they were when the file was opened."""
        self.check_reaches(offset + size)
        data = np.empty(size, np.uint8)
        try:
            with self._lock:
                self._file.seek(offset)
                count = self._file.readinto(data.data)
            version = version_of(os.fstat(self._file.fileno()))
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None
        if count != size or version != self._version:
            raise self._changed()
        return data

    def digest(self) -> str:
        """A hash of the whole file."""
        if self._digest is None:
            digest = xxhash.xxh3_128()
            for offset in range(0, self.size, _BYTES_HASHED_AT_ONCE):
                digest.update(self.read(offset, min(_BYTES_HASHED_AT_ONCE, self.size - offset)).data)
            self._digest = digest.hexdigest()
        return self._digest

    def check_reaches(self, end: int) -> None:
        """Raises unless the file has so many bytes."""
        if end > self.size:
            raise SetupError(f"{self.path} is truncated or corrupt: it ends after {self.size} bytes")

    def check_path(self) -> None:
        """Raises unless the path still leads to what we opened. For after a library has read the file by name."""
        if not self.path.exists() or version_of(self.path.stat()) != self._version:
            raise self._changed()

    def _changed(self) -> SetupError:
        return SetupError(f"{self.path} changed while it was being loaded; try again once it is whole")


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is replaced or written to."""
    return status.st_size, status.st_mtime_ns, status.st_ino
