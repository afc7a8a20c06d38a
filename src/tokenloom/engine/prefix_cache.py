"""Gives each running sequence its pages of every kind, starting from whatever an earlier one has computed."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.cache_layout import CacheLayout, PageKind
from tokenloom.engine.checkpoints import Checkpoint, CheckpointReason, WindowPage, outdated
from tokenloom.engine.page_store import PageStore
from tokenloom.engine.prefix_tree import Page
from tokenloom.engine.token_list import TokenList

_WORTH_A_CHECKPOINT = 8  # positions since the last one


class PageCopy(NamedTuple):
    kind: PageKind
    source: int
    target: int


class PendingCheckpoint(NamedTuple):
    """One that the step in progress passes. The backend writes the state at that position to `state`."""

    position: int
    reason: CheckpointReason
    state: int | None


class PassedCheckpoint(NamedTuple):
    """The pages of one that a step has taken. Even if it was not kept, they are intact until the next plan."""

    position: int
    state: int | None
    window: list[int]  # the pages that the window has at that position


@dataclass(eq=False, slots=True)
class PageTable:
    """All that one running sequence holds. Only the PrefixCache writes it."""

    scope: Hashable
    tokens: TokenList
    pages: list[Page] = field(default_factory=list)
    window: list[WindowPage] = field(default_factory=list)
    window_start: int = 0  # the index of the first of those; the ones before have been freed
    state: int | None = None
    base: int = 0  # the earliest position that the window and the state can still go back to
    next_base: int | None = None  # what that becomes after the step in progress; None between steps
    last_checkpoint: int = 0  # the position of the latest one on its way that is going to last
    pending: list[PendingCheckpoint] = field(default_factory=list)
    passed: list[PassedCheckpoint] = field(default_factory=list)  # in the latest step
    num_valid: int = 0  # positions that held the sequence's tokens at the end of that step


@dataclass(frozen=True)
class Allocation:
    """The pages for a sequence that is about to run."""

    table: PageTable
    num_cached: int  # positions that need no computing, once the copies are made
    num_matched: int  # positions that the tree knows: more than that, if there is no checkpoint so deep
    copies: list[PageCopy]


class PrefixCache:
    """Only the engine's thread uses it. Without `reuses`, it only hands out pages.

    For each sequence: `allocate`; then `grow`, `begin_step` and `commit` for each step; then `release`.
    """

    def __init__(self, layout: CacheLayout, idle_tokens: int, reuses: bool = True) -> None:
        self.layout = layout
        self.reuses = reuses
        self.store = PageStore(layout, idle_tokens)
        self.pools = self.store.pools

    def allocate(self, scope: Hashable, tokens: TokenList, reusable: int) -> Allocation | None:
        """Pages for all the tokens, reusing up to `reusable` cached positions. None if there is no room."""
        layout = self.layout
        matched, num_matched = self.store.tree.match(scope, tokens, reusable)
        path = self._checkpoints_along(scope, matched, tokens, num_matched)
        num_cached, checkpoint = path[-1] if path else (0, None)
        if not layout.needs_checkpoints:
            num_cached = num_matched

        table = PageTable(scope, tokens, matched[: num_cached // layout.page_tokens])
        table.last_checkpoint = max((at for at, each in path if each.reason is not CheckpointReason.PAUSED), default=0)
        if checkpoint is not None:
            table.base = checkpoint.base
            table.window_start = checkpoint.window_start
            table.window = checkpoint.window[: len(table.pages) - checkpoint.window_start]
        # A whole window's worth from the start, or more sequences would be admitted than can go on.
        window_end = min(len(tokens), max(num_cached + 1, layout.window))
        if not self._has_room_to_start(table, window_end):
            return None

        for page in table.pages:
            self.store.use(page)
        for window_page in table.window:
            self.store.use_window(window_page)
        self._note_use([each for _, each in path])
        copies = self._take_private_pages(table, num_cached, matched, checkpoint)
        self.grow(table, len(tokens), window_end)
        return Allocation(table, num_cached, num_matched, [copy for copy in copies if copy.source != copy.target])

    def num_reusable(self, scope: Hashable, tokens: TokenList, reusable: int) -> int:
        """The positions that `allocate` would find cached. It changes nothing."""
        matched, num_matched = self.store.tree.match(scope, tokens, reusable)
        if not self.layout.needs_checkpoints:
            return num_matched
        return max((reach for reach, _ in self._checkpoints_along(scope, matched, tokens, num_matched)), default=0)

    def grow(self, table: PageTable, length: int, window_end: int) -> bool:
        """Adds full pages for so many tokens, and window pages up to `window_end`. False if there is room for less."""
        while len(table.pages) * self.layout.page_tokens < length:
            if not self.pools.has_room({PageKind.FULL: 1}):
                return False
            table.pages.append(Page(self.store.take(PageKind.FULL), users=1))
        while self._missing_window_pages(table, window_end) > 0:
            if not self.pools.has_room({PageKind.WINDOW: 1}):
                return False
            table.window.append(WindowPage(self.store.take(PageKind.WINDOW), users=1))
        return True

    def capacity(self, table: PageTable) -> int:
        """The position up to which it has pages to write to."""
        pages = len(table.pages)
        if self.layout.window:
            pages = min(pages, table.window_start + len(table.window))
        return pages * self.layout.page_tokens

    def begin_step(self, table: PageTable, next_base: int, wanted: Mapping[int, CheckpointReason]) -> None:
        """`wanted` has checkpoints from `table.base` to `next_base`. They are taken as far as there is room."""
        table.next_base = next_base
        table.passed = []
        for position, reason in sorted(wanted.items()):
            if position < table.last_checkpoint + _WORTH_A_CHECKPOINT:
                continue
            if table.state is not None and not self.pools.has_room({PageKind.STATE: 1}):
                return
            state = None if table.state is None else self.store.take(PageKind.STATE)
            table.pending.append(PendingCheckpoint(position, reason, state))
            table.last_checkpoint = position

    def commit(self, table: PageTable, start: int, stop: int) -> None:
        """Ends a step, after which the positions before `stop` hold the sequence's tokens. `start` is the step's."""
        table.num_valid = stop
        if self.reuses and stop > start:
            self._record_pages(table, start, stop)
        if table.next_base is None:
            return
        for position, reason, state in table.pending:
            if position <= stop:
                self._keep(table, position, position, state, reason)
            elif state is not None:
                self.store.put(PageKind.STATE, state)
        table.pending.clear()
        table.base = table.next_base
        table.next_base = None
        while table.window and table.window_start < self.layout.first_window_page(table.base):
            self.store.leave_window(table.window.pop(0))
            table.window_start += 1

    def skip(self, table: PageTable, start: int, position: int) -> bool:
        """As a step from `start` to `position`, whose window pages are all new. False if there is no room for them."""
        layout = self.layout
        if layout.window:
            indices = range(layout.first_window_page(position), layout.pages_for(position + 1))
            if not self.pools.has_room({PageKind.WINDOW: len(indices) - sum(page.users == 1 for page in table.window)}):
                return False
            for page in table.window:
                self.store.leave_window(page)
            table.window_start = layout.first_window_page(position)
            table.window = [WindowPage(self.store.take(PageKind.WINDOW), users=1) for _ in indices]
        if layout.needs_checkpoints:
            table.base = position
        self.commit(table, start, position)
        return True

    def release(self, table: PageTable, num_valid: int, reason: CheckpointReason) -> None:
        """Gives up a sequence's pages. Its window and its state become a checkpoint, if they are known to be good."""
        states = [pending.state for pending in table.pending]
        is_between_steps = table.next_base is None
        if self.layout.needs_checkpoints and is_between_steps and num_valid >= max(table.base, 1):
            self._keep(table, table.base, num_valid, table.state, reason)
        else:
            states.append(table.state)
        for state in states:
            if state is not None:
                self.store.put(PageKind.STATE, state)
        for window_page in table.window:
            self.store.leave_window(window_page)
        for page in reversed(table.pages):
            self.store.leave(page)
        self.store.trim()

    def _checkpoints_along(
        self, scope: Hashable, matched: list[Page], tokens: TokenList, length: int
    ) -> list[tuple[int, Checkpoint]]:
        """Those from which the first `length` tokens can resume, each after the position; the deepest last."""
        if not matched or not self.layout.needs_checkpoints:
            return []
        anchors = [self.store.tree.root(scope), *matched[: length // self.layout.page_tokens]]
        found = [(each.reach(tokens, length), each) for page in anchors for each in self.store.checkpoints_at(page)]
        # Of two that reach as far, the one that has the least beyond that point: others may still want the other.
        return sorted((entry for entry in found if entry[0]), key=lambda entry: (entry[0], -entry[1].end))

    def _has_room_to_start(self, table: PageTable, window_end: int) -> bool:
        idle_window_pages = sum(1 for page in table.window if not page.users)
        needed = {
            PageKind.FULL: self.layout.pages_for(len(table.tokens)) - sum(1 for page in table.pages if page.users),
            PageKind.WINDOW: idle_window_pages + self._missing_window_pages(table, window_end),
            PageKind.STATE: 1 if self.layout.states.count else 0,
        }
        return self.pools.has_room(needed)

    def _missing_window_pages(self, table: PageTable, end: int) -> int:
        return self.layout.pages_for(end) - table.window_start - len(table.window) if self.layout.window else 0

    def _note_use(self, path: list[Checkpoint]) -> None:
        for checkpoint in path:
            self.store.touch(checkpoint)
        dropped = outdated(path)
        if path and path[-1].reason is CheckpointReason.PAUSED:
            dropped.append(path[-1])
        for checkpoint in dropped:
            self.store.drop(checkpoint)

    def _take_private_pages(
        self, table: PageTable, num_cached: int, matched: list[Page], checkpoint: Checkpoint | None
    ) -> list[PageCopy]:
        """The state, and the pages in which `num_cached` falls.

        Their sources may be evicted meanwhile. That does no harm, since nothing writes them before the copies are made.
        """
        copies = []
        index, extra = divmod(num_cached, self.layout.page_tokens)
        if extra:
            source = matched[index]
            if source.users == 0 and extra == len(source.tokens):  # nothing is lost by going on in that very page
                self.store.evict(source)
            table.pages.append(Page(self.store.take(PageKind.FULL), users=1))
            copies.append(PageCopy(PageKind.FULL, source.id, table.pages[-1].id))
        if extra and checkpoint is not None and self.layout.window:
            table.window.append(WindowPage(self.store.take(PageKind.WINDOW), users=1))
            window_source = checkpoint.window[index - checkpoint.window_start]
            copies.append(PageCopy(PageKind.WINDOW, window_source.id, table.window[-1].id))
        if self.layout.states.count:
            table.state = self.store.take(PageKind.STATE)
            if checkpoint is not None and checkpoint.state is not None:
                copies.append(PageCopy(PageKind.STATE, checkpoint.state, table.state))
        return copies

    def _record_pages(self, table: PageTable, start: int, stop: int) -> None:
        """A filled page gives way to an equal one."""
        size = self.layout.page_tokens
        for index in range(start // size, self.layout.pages_for(stop)):
            page = table.pages[index]
            held = table.tokens.slice(index * size, min(stop, (index + 1) * size))
            if page.tokens != held:
                recorded = self.store.tree.insert(page, self._page_before(table, index), held)
                if recorded is not page:
                    self.store.use(recorded)
                    self.store.put(PageKind.FULL, page.id)
                    table.pages[index] = recorded

    def _page_before(self, table: PageTable, index: int) -> Page:
        return table.pages[index - 1] if index else self.store.tree.root(table.scope)

    def _keep(self, table: PageTable, base: int, end: int, state: int | None, reason: CheckpointReason) -> None:
        layout = self.layout
        first = layout.first_window_page(base) if layout.window else 0
        window = table.window[first - table.window_start : layout.pages_for(end) - table.window_start]
        if reason is not CheckpointReason.PAUSED:
            table.passed.append(
                PassedCheckpoint(base, state, [page.id for page in window[: layout.pages_for(base) - first]])
            )
        if state is None:  # then it serves every position whose window lies in these pages
            base = first * layout.page_tokens + layout.window - 1 if first else 0
        index = base // layout.page_tokens
        offset = index * layout.page_tokens
        anchor = self._page_before(table, index)
        self.store.keep(Checkpoint(anchor, offset, table.tokens.slice(offset, end), base, state, window, first, reason))
