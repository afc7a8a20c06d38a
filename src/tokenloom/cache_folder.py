"""A private folder of files that can all be made again, within a limit on their size."""

import contextlib
import errno
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import xxhash

from tokenloom.errors import SetupError

_MAGIC = b"TKLOOM\x00\x01"  # the last two bytes are the version of a record's format
HEADER_BYTES = len(_MAGIC) + 16
_PARTIAL = ".partial"
_ABANDONED_SECONDS = 600  # since the last write to a partial file


class CacheFolder:
    """Any thread or process may use it. A file's time of access says when it was last of use.

    A *record* is a file with a version and a checksum, which covers its name too. Whatever is wrong with one, it counts
    as missing. Reading never raises; writing raises an OSError and leaves nothing behind.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        """It raises a SetupError unless the folder can be made, or is this account's own."""
        self.path = path
        self.max_bytes = max_bytes
        try:
            self._claim()
        except OSError as error:
            raise SetupError(f"cannot keep a cache in {path}: {error.strerror}") from None

    def has(self, name: str) -> bool:
        return os.path.exists(self.path / name)

    def names_in(self, subfolder: str) -> list[str]:
        try:
            return os.listdir(self.path / subfolder)
        except OSError:
            return []

    def read(self, name: str) -> memoryview | None:
        """A record's contents. One that is damaged is removed, so that it gets written anew."""
        try:
            data = memoryview((self.path / name).read_bytes())
        except OSError:
            return None
        if data[:HEADER_BYTES] == _header(name, [data[HEADER_BYTES:]]):
            return data[HEADER_BYTES:]
        self.remove(name)
        return None

    def write(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        """A record of these parts, joined. It is not synced: if a power cut damages it, the checksum shows that."""
        with self.creating(name) as file:
            file.writelines([_header(name, parts), *parts])

    @contextlib.contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        """A file that gets this name once it is whole. What a kill leaves of one is removed by a later `trim`."""
        self._claim()  # it may have been deleted
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                yield file
            (self.path / name).parent.mkdir(mode=0o700, exist_ok=True)
            os.replace(partial, self.path / name)
        except BaseException:
            self.remove(os.path.basename(partial))
            raise

    def touch(self, name: str, used_ns: int | None = None) -> bool:
        """Notes a use of a file, by default now. Returns whether it is there."""
        try:
            modified_ns = (self.path / name).stat().st_mtime_ns
            os.utime(self.path / name, ns=(used_ns or time.time_ns(), modified_ns))
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()
            if (parent := (self.path / name).parent) != self.path:
                parent.rmdir()  # if it is empty

    def trim(self, most_bytes: int) -> int:
        """Removes the files that have gone unused the longest, until no more than this is left. Returns what is."""
        files = sorted(self._sweep())
        total = sum(size for _, size, _ in files)
        for _, size, name in files:
            if total <= most_bytes:
                break
            self.remove(name)
            total -= size
        return total

    def _claim(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.lstat()
        if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode)):
            raise OSError(errno.EPERM, "it is a link, or belongs to another account")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)

    def _sweep(self) -> Iterator[tuple[int, int, str]]:
        """Removes abandoned files, and gives the last use, the size and the name of each of the others."""
        for folder, _, names in os.walk(self.path):
            for name in names:
                path = os.path.join(folder, name)
                with contextlib.suppress(OSError):  # another process may have removed it
                    status = os.lstat(path)
                    if name.endswith(_PARTIAL) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                        os.unlink(path)
                    else:
                        yield status.st_atime_ns, status.st_size, os.path.relpath(path, self.path)


def _header(name: str, parts: Sequence[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for part in parts:
        checksum.update(part)
    return _MAGIC + checksum.digest()
