"""Packed weights on disk. Mapping them takes next to no time, and all the processes that do share the memory."""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import shutil
import threading
from collections.abc import Iterable
from typing import IO

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from tokenloom.cache_folder import CacheFolder
from tokenloom.models.weight_file import WeightFile, version_of

log = logging.getLogger(__name__)

LEAST_CACHED_BYTES = 32 << 20  # less than this is packed, or hashed, in a few hundredths of a second
_LONGEST_WAIT_SECONDS = 1800  # for another process that is packing the same weights
_BYTES_WRITTEN_AT_ONCE = 2 << 20  # in whole huge pages, so that the system can cache and map the file in them


def remembered_digest(file: WeightFile, folder: CacheFolder | None) -> str:
    """The file's digest. It is worked out again only if the file's size, dates or inode have changed."""
    if folder is None or file.size < LEAST_CACHED_BYTES:
        return file.digest()
    name = f"{_hash(file.identity)}.digest"
    if (known := folder.read(name)) is not None:
        folder.touch(name)
        return str(known, "ascii")
    digest = file.digest()
    with contextlib.suppress(OSError):
        folder.write(name, [digest.encode()])
    return digest


def size_limit(folder: CacheFolder) -> int:
    """The cache is on unless it is turned off, so it leaves at least as much of the disk free as it takes."""
    taken = folder.trim(folder.max_bytes)
    return min(folder.max_bytes, (shutil.disk_usage(folder.path).free + taken) // 2)


class PackedFile:
    """One model's matrices end to end, and beside them a record of how they were made, with their checksum.

    The file is only ever replaced or removed, never changed, so a process that has mapped it keeps what it has.
    """

    def __init__(self, folder: CacheFolder, source: object, software: object) -> None:
        """Both are JSON values. Other `software` writes over the file, so that upgrades leave nothing behind."""
        self._folder = folder
        self._source = source
        self._software = _hash(software)

    def map(self, contents: object, size: int, chunks: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint8] | None:
        """The file, which is made of `chunks` if it is missing or does not match. None if it cannot be."""
        name = _hash([self._source, contents])
        try:
            with FileLock(self._folder.path / f"{name}.lock", _LONGEST_WAIT_SECONDS, mode=0o600):
                data = self._open(name, size)
                return self._make(name, size, chunks) if data is None else data
        except OSError as error:
            log.warning("The packed weights are not kept in %s: %s", self._folder.path, error.strerror or error)
            return None

    def _open(self, name: str, size: int) -> NDArray[np.uint8] | None:
        stored = self._folder.read(f"{name}.record")
        record = json.loads(bytes(stored)) if stored else {}
        if record.get("software") != self._software or not self._folder.touch(f"{name}.weights"):
            return None
        self._folder.touch(f"{name}.record")
        with open(self._folder.path / f"{name}.weights", "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != size:
                return None
            data = _mapped(file)
            # The checksum takes as long as reading it all, so a file that is known to be whole is spared it.
            if record["whole_as"] != list(version_of(status)):
                if xxhash.xxh3_128_hexdigest(data.data) != record["checksum"]:
                    return None
                self._vouch_later(name, file, record["checksum"])
        return data

    def _make(self, name: str, size: int, chunks: Iterable[NDArray[np.uint8]]) -> NDArray[np.uint8] | None:
        self._folder.remove(f"{name}.weights")
        limit = size_limit(self._folder)
        if size > limit:
            log.info("The packed weights are not kept in %s, which has too little room", self._folder.path)
            return None
        self._folder.trim(limit - size)
        with self._folder.creating(f"{name}.weights") as file:
            checksum = _write(file, chunks)
        self._write_record(name, checksum, None)
        with open(self._folder.path / f"{name}.weights", "rb") as file:
            self._vouch_later(name, file, checksum)
            return _mapped(file)

    def _vouch_later(self, name: str, file: IO[bytes], checksum: str) -> None:
        """Records that the file is whole, once no power cut could damage it. On a slow disk that takes a while."""
        descriptor = os.dup(file.fileno())
        version = version_of(os.fstat(descriptor))

        def vouch() -> None:
            with contextlib.suppress(OSError):
                os.fsync(descriptor)
                self._write_record(name, checksum, version)
            os.close(descriptor)

        threading.Thread(target=vouch, name="tokenloom-sync", daemon=True).start()

    def _write_record(self, name: str, checksum: str, whole_as: tuple[int, ...] | None) -> None:
        record = {"software": self._software, "checksum": checksum, "whole_as": whole_as}
        self._folder.write(f"{name}.record", [json.dumps(record).encode()])


def _write(file: IO[bytes], chunks: Iterable[NDArray[np.uint8]]) -> str:
    """Returns the checksum."""
    checksum = xxhash.xxh3_128()
    piece = np.empty(_BYTES_WRITTEN_AT_ONCE, np.uint8)
    filled = 0
    for chunk in chunks:
        checksum.update(chunk.data)
        while count := min(len(chunk), len(piece) - filled):
            piece[filled : filled + count] = chunk[:count]
            chunk = chunk[count:]
            filled = (filled + count) % len(piece)
            if filled == 0:
                file.write(piece.data)
    file.write(piece[:filled].data)
    return checksum.hexdigest()


def _mapped(file: IO[bytes]) -> NDArray[np.uint8]:
    """All of it is in memory afterwards, so the first request is as fast as any other."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # only advice
            mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    data[:: mmap.PAGESIZE].max()  # touches every page
    return data


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]
