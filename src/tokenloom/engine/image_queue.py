"""Encodes the images that running sequences need next, a little between steps, and keeps the results for a while."""

import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.encoder import Sliced
from tokenloom.engine.prompt_images import PlacedImage
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.stats import Stats

Rows = NDArray[np.float32]

KEPT_BYTES = 128 << 20  # of embeddings that no sequence needs now
_ELDEST_EVERY = 4  # tiles. The others go to whichever image is nearest its end.


class Tower(Protocol):
    def encode(self, tile: Any) -> Sliced[Rows]:
        """An embedding for each of the tile's tokens."""


@dataclass(eq=False)
class _Job:
    key: Hashable
    image: PlacedImage
    pixels: Future[Sequence[Any]]
    sequences: list[ScheduledSequence] = field(default_factory=list)  # that wait for it
    done: list[Rows] = field(default_factory=list)

    @property
    def num_left(self) -> int:
        return sum(tile.end - tile.start for tile in self.image.tiles[len(self.done) :])


class ImageQueue:
    """Only the engine's thread uses it. In each turn: `hold_back`, then the step with `rows_for`, then `encode`.

    A sequence's images are encoded one at a time as it reaches them, so one that the prefix cache has passed never is,
    and the memory does not grow with their number. An image that nobody waits for any more is dropped half done.
    """

    def __init__(self, tower: Tower, stats: Stats, wake_engine: Callable[[], object]) -> None:
        self._tower = tower
        self._stats = stats
        self._wake_engine = wake_engine
        self._cutter = ThreadPoolExecutor(1, "tokenloom-images")  # Pillow works without the GIL
        self._encoded: OrderedDict[Hashable, list[Rows]] = OrderedDict()  # for each tile; the last used at the end
        self._num_bytes = 0
        self._jobs: dict[Hashable, _Job] = {}  # the eldest first
        self._in_progress: tuple[_Job, Sliced[Rows]] | None = None
        self._num_tiles = 0

    @property
    def has_work(self) -> bool:
        """If not, it wakes the engine when it has."""
        return any(job.pixels.done() for job in self._jobs.values())

    def hold_back(self, running: Sequence[ScheduledSequence]) -> None:
        """Tells each sequence how far it can go in this step."""
        for job in self._jobs.values():
            job.sequences.clear()
        in_use = set()
        for sequence in running:
            sequence.ready_until = sys.maxsize
            images = None if sequence.is_restoring else sequence.images
            if images is None or (image := images.next_image(sequence.num_computed)) is None:
                continue
            key = sequence.scope, image.key
            if key not in self._encoded:
                self._job_for(key, image).sequences.append(sequence)
                sequence.ready_until = image.start
                continue
            self._encoded.move_to_end(key)
            in_use.add(key)
            if following := images.next_image(image.end):
                sequence.ready_until = following.start
        for job in [job for job in self._jobs.values() if not job.sequences]:
            self._drop(job)
        while self._num_bytes > KEPT_BYTES and next(iter(self._encoded)) not in in_use:
            self._num_bytes -= sum(rows.nbytes for rows in self._encoded.popitem(last=False)[1])

    def rows_for(self, sequence: ScheduledSequence, start: int, stop: int) -> list[tuple[int, Rows]]:
        """The embeddings at these positions, which lie before its `ready_until`; each run after its first position."""
        image = sequence.images.next_image(start) if sequence.images else None
        if image is None or image.start >= stop:
            return []
        return [
            (max(start, tile.start), rows[max(start - tile.start, 0) : stop - tile.start])
            for tile, rows in zip(image.tiles, self._encoded[sequence.scope, image.key], strict=True)
            if tile.start < stop and start < tile.end
        ]

    def encode(self, seconds: float) -> dict[ScheduledSequence, Exception]:
        """Works for about so long, or to the end of a tile. Returns the sequences whose image has failed."""
        deadline = time.perf_counter() + seconds
        job = self._in_progress[0] if self._in_progress else self._next_job()
        if job is None:
            return {}
        try:
            if self._in_progress is None:
                self._in_progress = job, self._tower.encode(job.pixels.result()[len(job.done)])
            next(self._in_progress[1])
            while time.perf_counter() < deadline:
                next(self._in_progress[1])
        except StopIteration as end:
            self._end_tile(job, end.value)
        except Exception as error:
            self._drop(job)
            return dict.fromkeys(job.sequences, error)
        return {}

    def close(self) -> None:
        self.hold_back(())
        self._encoded.clear()
        self._cutter.shutdown(wait=False)
        del self._tower

    def _job_for(self, key: Hashable, image: PlacedImage) -> _Job:
        if key not in self._jobs:
            self._jobs[key] = _Job(key, image, self._cutter.submit(image.cut))
            self._jobs[key].pixels.add_done_callback(lambda future: self._wake_engine())
        return self._jobs[key]

    def _next_job(self) -> _Job | None:
        jobs = [job for job in self._jobs.values() if job.pixels.done()]
        is_eldests_turn = self._num_tiles % _ELDEST_EVERY == _ELDEST_EVERY - 1

        def rank(job: _Job) -> tuple[int, int]:
            return min(sequence.priority for sequence in job.sequences), 0 if is_eldests_turn else job.num_left

        return min(jobs, key=rank, default=None)

    def _end_tile(self, job: _Job, rows: Rows) -> None:
        self._in_progress = None
        self._num_tiles += 1
        job.done.append(rows)
        if len(job.done) == len(job.image.tiles):
            self._encoded[job.key] = job.done
            self._num_bytes += sum(rows.nbytes for rows in job.done)
            self._stats.encoded_images += 1
            del self._jobs[job.key]

    def _drop(self, job: _Job) -> None:
        job.pixels.cancel()
        del self._jobs[job.key]
        if self._in_progress and self._in_progress[0] is job:
            self._in_progress[1].close()
            self._in_progress = None
