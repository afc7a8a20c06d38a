"""Writes the prefix cache's files on a thread of its own, so that no step waits for a disk."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.cache_folder import HEADER_BYTES, CacheFolder

log = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 128 << 20
_MOST_WAITING_JOBS = 100_000
_SHARE_AFTER_TRIMMING = 0.9  # of the limit; trimming looks at every file, so it is not done for each one
_LAST_WRITES_SECONDS = 5.0


class _Job(NamedTuple):
    name: str
    used_ns: int
    parts: Sequence[memoryview]  # none, if the file is there and only its use is to be noted

    @property
    def num_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class DiskWriter:
    """One thread hands it records, which it writes in that order. One that cannot be written is dropped."""

    def __init__(self, folder: CacheFolder) -> None:
        self.most_for_a_sequence = int(folder.max_bytes * _SHARE_AFTER_TRIMMING)
        self._folder = folder
        self._room = 0  # bytes that may be written before the folder has to be looked at again
        self._is_failing = False
        self._changed = threading.Condition()  # for the three below
        self._jobs: deque[_Job] = deque()
        self._waiting_bytes = 0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="tokenloom-disk", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether the disk is so far behind that nothing more should be handed over."""
        return self._waiting_bytes >= _MOST_WAITING_BYTES or len(self._jobs) >= _MOST_WAITING_JOBS

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def add(self, name: str, used_ns: int, parts: Sequence[memoryview] = ()) -> None:
        job = _Job(name, used_ns, parts)
        with self._changed:
            self._jobs.append(job)
            self._waiting_bytes += job.num_bytes
            self._changed.notify()

    def close(self) -> None:
        """Waits for what is still to be written, but not for long."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(_LAST_WRITES_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if not self._jobs:
                    return
            self._do(self._jobs[0])
            with self._changed:
                self._waiting_bytes -= self._jobs.popleft().num_bytes

    def _do(self, job: _Job) -> None:
        if not job.parts or job.num_bytes > self.most_for_a_sequence:
            self._folder.touch(job.name, job.used_ns)
            return
        try:
            self._make_room(job.num_bytes + HEADER_BYTES)
            self._folder.write(job.name, job.parts)
        except OSError as error:
            if not self._is_failing:
                log.warning("Prompts are not being saved in %s: %s", self._folder.path, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False
            self._folder.touch(job.name, job.used_ns)

    def _make_room(self, num_bytes: int) -> None:
        """Other models and processes may write there too, so it never counts on more than the last tenth."""
        if num_bytes > self._room:
            limit = self._folder.max_bytes
            self._folder.trim(min(self.most_for_a_sequence, limit - num_bytes))
            self._room = limit - self.most_for_a_sequence
        self._room -= num_bytes
