"""The prefix cache's second tier, on disk, which outlives the process."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from tokenloom.backends.protocol import PagedBackend
from tokenloom.cache_folder import CacheFolder
from tokenloom.cache_layout import PageKind
from tokenloom.engine.disk_writer import DiskWriter
from tokenloom.engine.page_names import PageNames
from tokenloom.engine.prefix_cache import PageTable, PassedCheckpoint
from tokenloom.engine.scheduler import Scheduler
from tokenloom.engine.sequence import ScheduledSequence

_READING_SECONDS = 0.25  # in one step, for which other sequences wait
_NS_BETWEEN_PAGES = 1000


@dataclass(slots=True)
class _Progress:
    """How far one run of a sequence has been read and saved."""

    names: PageNames
    started_ns: int
    goal: int = 0  # the position that reading is going to reach
    num_read: int = 0  # full pages
    num_saved: int = 0
    has_met_damage: bool = False  # then its other files are in doubt too, and are written anew

    def used_ns(self, index: int) -> int:
        """A prefix's later pages count as older, since they are of no use once an earlier one has gone."""
        return self.started_ns - index * _NS_BETWEEN_PAGES


class DiskCache:
    """Only the engine's thread uses it. A file that is missing or damaged only means that its positions are computed.

    There is a file for each full page that is filled. A model with windows or a state also has one for each checkpoint,
    with its state, its window's pages, and the full page in which it falls.
    """

    def __init__(self, folder: CacheFolder, identity: str, backend: PagedBackend, scheduler: Scheduler) -> None:
        """`identity` names all that decides the bits of a page, apart from its scope and its tokens."""
        self.writer = DiskWriter(folder)
        self._folder = folder
        self._identity = identity
        self._backend = backend
        self._scheduler = scheduler
        self._layout = scheduler.cache.layout
        self._progress: dict[PageTable, _Progress] = {}

    def restore(self) -> None:
        """Takes newly admitted sequences as far as the disk has them. One that takes too long stays `is_restoring`."""
        deadline = time.monotonic() + _READING_SECONDS
        known = self._progress
        self._progress = {}
        for sequence in self._scheduler.running:
            progress = self._progress[sequence.table] = known.get(sequence.table) or self._begin(sequence)
            while progress.goal > sequence.num_computed and time.monotonic() < deadline:
                self._read_next(sequence, progress)
            sequence.is_restoring = progress.goal > sequence.num_computed

    def save(self, tables: Iterable[PageTable]) -> None:
        """Call it after a step and before the next plan, with the tables that the step's sequences had in it."""
        layout = self._layout
        most_pages = self.writer.most_for_a_sequence // max(layout.full.page_bytes, 1)
        for table in tables:
            progress = self._progress[table]
            num_filled = min(table.num_valid // layout.page_tokens, most_pages) if layout.full.page_bytes else 0
            while progress.num_saved < num_filled and not self.writer.is_busy:
                index = progress.num_saved
                self._save(progress, progress.names.page(index), index, [(PageKind.FULL, table.pages[index].id)])
                progress.num_saved += 1
            for checkpoint in table.passed:
                index = checkpoint.position // layout.page_tokens
                if checkpoint.position and index < most_pages and not self.writer.is_busy:
                    name = progress.names.checkpoint(checkpoint.position)
                    self._save(progress, name, index, self._pages_of(table, checkpoint))

    def close(self) -> None:
        self._progress = {}
        self.writer.close()

    def _save(self, progress: _Progress, name: str, index: int, pages: list[tuple[PageKind, int]]) -> None:
        is_stored = not progress.has_met_damage and self._folder.has(name)
        parts = [] if is_stored else [self._backend.read_page(page, kind) for kind, page in pages]
        self.writer.add(name, progress.used_ns(index), parts)

    def _pages_of(self, table: PageTable, checkpoint: PassedCheckpoint) -> list[tuple[PageKind, int]]:
        """In the order in which a checkpoint's file has them."""
        index, extra = divmod(checkpoint.position, self._layout.page_tokens)
        pages = [(PageKind.FULL, table.pages[index].id)] if extra else []
        pages += [(PageKind.WINDOW, page) for page in checkpoint.window]
        return pages if checkpoint.state is None else [*pages, (PageKind.STATE, checkpoint.state)]

    def _begin(self, sequence: ScheduledSequence) -> _Progress:
        size = self._layout.page_tokens
        names = PageNames(self._identity, sequence.scope, sequence.tokens, size)
        progress = _Progress(names, time.time_ns(), num_read=sequence.num_computed // size)
        progress.goal = self._deepest(sequence, progress, sequence.wanted_from)
        # A conversation resumes from its latest checkpoint. Those that the next one is going to want must not age.
        if self._layout.needs_checkpoints and not self.writer.is_busy:
            interval = self._layout.checkpoint_interval
            for position in (*sequence.checkpoints, *range(interval, len(sequence.tokens.prompt), interval)):
                self.writer.add(names.checkpoint(position), progress.used_ns(position // size))
        return progress

    def _deepest(self, sequence: ScheduledSequence, progress: _Progress, limit: int) -> int:
        """The last position up to the limit for which all files are there, or 0."""
        size = self._layout.page_tokens
        names = progress.names
        end = min(progress.num_read, limit // size)
        while end < limit // size and (not self._layout.full.page_bytes or self._folder.has(names.page(end))):
            end += 1
        if not self._layout.needs_checkpoints:
            return end * size
        for index in range(end, sequence.num_computed // size - 1, -1):
            folder = names.checkpoints(index)
            listed = {f"{folder}/{name}" for name in self._folder.names_in(folder)}
            positions = range(min(limit, (index + 1) * size - 1), index * size - 1, -1) if listed else ()
            if found := next((position for position in positions if names.checkpoint(position) in listed), 0):
                return found
        return 0

    def _read_next(self, sequence: ScheduledSequence, progress: _Progress) -> None:
        """Reads one file on the way to the goal. If that fails, it settles for a nearer goal."""
        size = self._layout.page_tokens
        index = progress.num_read
        if index >= progress.goal // size or not self._layout.full.page_bytes:
            if not self._read_checkpoint(sequence, progress):
                progress.goal = self._deepest(sequence, progress, progress.goal - 1)
        elif (data := self._folder.read(progress.names.page(index))) is None:
            progress.has_met_damage = True
            progress.goal = self._deepest(sequence, progress, (index + 1) * size - 1)
        else:
            self._backend.write_page(sequence.table.pages[index].id, PageKind.FULL, data)
            progress.num_read += 1
            if not self._layout.needs_checkpoints:
                self._scheduler.skip_to(sequence, progress.num_read * size)

    def _read_checkpoint(self, sequence: ScheduledSequence, progress: _Progress) -> bool:
        position = progress.goal
        name = progress.names.checkpoint(position)
        data = self._folder.read(name)
        if data is None or not self._scheduler.skip_to(sequence, position):
            return False
        table = sequence.table
        window = table.window[: self._layout.pages_for(position) - table.window_start]
        for kind, page in self._pages_of(table, PassedCheckpoint(position, table.state, [each.id for each in window])):
            data = data[self._backend.write_page(page, kind, data) :]
        self.writer.add(name, progress.used_ns(position // self._layout.page_tokens))
        return True
