"""Who holds each page of the cache, and what is forgotten when more are needed."""

from itertools import count

from tokenloom.cache_layout import CacheLayout, PageKind
from tokenloom.engine.checkpoints import Checkpoint, WindowPage
from tokenloom.engine.page_pool import PagePools
from tokenloom.engine.prefix_tree import Page, PrefixTree


class PageStore:
    """Full pages that no sequence uses are *idle*. They and the checkpoints are evicted, least recently used first,
    when their memory is needed, or when there are more than `idle_tokens` call for.

    Ask `pools.has_room` before taking a page. Only the engine's thread uses it.
    """

    def __init__(self, layout: CacheLayout, idle_tokens: int) -> None:
        self.pools = PagePools(layout)
        self.tree = PrefixTree(layout.page_tokens)
        self._max_idle = layout.pages_for(idle_tokens)
        self._max_checkpoints = layout.checkpoints_for(idle_tokens)
        self._clock = count()
        # Each with the time of its last use, oldest first. A page always comes before its parent.
        self._idle: dict[Page, int] = {}
        self._checkpoints: dict[Checkpoint, int] = {}
        self._anchored: dict[Page, list[Checkpoint]] = {}

    def take(self, kind: PageKind) -> int:
        """A page for a sequence. One that is evicted for it comes back with its contents intact."""
        pool = self.pools[kind]
        while not self.pools.can_take(kind):
            self._evict_oldest(kind if pool.num_taken == pool.count else None)
        pool.num_used += 1
        return pool.take()

    def put(self, kind: PageKind, page: int) -> None:
        """Takes back a page that only one sequence had."""
        self.pools[kind].num_used -= 1
        self.pools[kind].put(page)

    def use(self, page: Page) -> None:
        if page.users == 0:
            del self._idle[page]
            self.pools[PageKind.FULL].num_used += 1
        page.users += 1

    def leave(self, page: Page) -> None:
        """Call it for a sequence's pages from the last to the first."""
        page.users -= 1
        if page.users == 0:
            self.pools[PageKind.FULL].num_used -= 1
            self._idle[page] = next(self._clock)
            if self.tree.is_redundant(page):
                self.evict(page)

    def use_window(self, page: WindowPage) -> None:
        if page.users == 0:
            self.pools[PageKind.WINDOW].num_used += 1
        page.users += 1

    def leave_window(self, page: WindowPage) -> None:
        page.users -= 1
        if page.users == 0:
            self.pools[PageKind.WINDOW].num_used -= 1
            self._free_if_unheld(page)

    def checkpoints_at(self, anchor: Page) -> list[Checkpoint]:
        return self._anchored.get(anchor, [])

    def keep(self, checkpoint: Checkpoint) -> None:
        """The checkpoint's state, which a sequence has taken, is the store's from now on."""
        for other in self.checkpoints_at(checkpoint.anchor):
            if other.covers(checkpoint):
                other.reason = max(other.reason, checkpoint.reason)
                self.touch(other)
                if checkpoint.state is not None:
                    self.put(PageKind.STATE, checkpoint.state)
                return
        if checkpoint.state is not None:
            self.pools[PageKind.STATE].num_used -= 1
        for page in checkpoint.window:
            page.checkpoints += 1
        self._anchored.setdefault(checkpoint.anchor, []).append(checkpoint)
        self.touch(checkpoint)
        if len(self._checkpoints) > self._max_checkpoints:
            self.drop(next(iter(self._checkpoints)))

    def touch(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.pop(checkpoint, None)
        self._checkpoints[checkpoint] = next(self._clock)

    def drop(self, checkpoint: Checkpoint) -> None:
        del self._checkpoints[checkpoint]
        if checkpoint.state is not None:
            self.pools[PageKind.STATE].put(checkpoint.state)
        for page in checkpoint.window:
            page.checkpoints -= 1
            self._free_if_unheld(page)
        anchored = self._anchored[checkpoint.anchor]
        anchored.remove(checkpoint)
        if not anchored:
            del self._anchored[checkpoint.anchor]

    def evict(self, page: Page) -> None:
        """Forgets an idle page, and the checkpoints that follow from it."""
        self._drop_all_at(page)
        del self._idle[page]
        if (root := self.tree.remove(page)) is not None:
            self._drop_all_at(root)
        self.pools[PageKind.FULL].put(page.id)

    def trim(self) -> None:
        """Keeps no more idle pages than `idle_tokens` fill, of either kind."""
        while len(self._idle) > self._max_idle:
            self.evict(next(iter(self._idle)))
        windows = self.pools[PageKind.WINDOW]
        while windows.num_taken - windows.num_used > self._max_idle:
            self._evict_oldest(PageKind.WINDOW)

    def evict_all(self) -> None:
        while self._idle or self._checkpoints:
            self._evict_oldest(None)

    def _evict_oldest(self, kind: PageKind | None) -> None:
        """With a kind, only what can free a page of that kind."""
        page = next(iter(self._idle), None) if kind in (None, PageKind.FULL) else None
        checkpoint = next(iter(self._checkpoints), None) if kind is not PageKind.FULL else None
        if page is not None and (checkpoint is None or self._idle[page] < self._checkpoints[checkpoint]):
            self.evict(page)
        else:
            assert checkpoint is not None, "there was room"
            self.drop(checkpoint)

    def _drop_all_at(self, anchor: Page) -> None:
        for checkpoint in list(self.checkpoints_at(anchor)):
            self.drop(checkpoint)

    def _free_if_unheld(self, page: WindowPage) -> None:
        if page.users == 0 and page.checkpoints == 0:
            self.pools[PageKind.WINDOW].put(page.id)
