"""Who uses each page of the KV cache, and a prefix tree of what the pages hold."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom.engine.page_pool import PagePool
from tokenloom.engine.token_list import TokenList, common_length

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    """Only a full page is ever shared or has children. A page that is partly filled can only be copied."""

    id: int
    users: int = 0
    tokens: list[int] = field(default_factory=list)  # what the tree says it holds
    parent: "Page | None" = None  # None while it is outside the tree
    children: "list[Page]" = field(default_factory=list)  # sorted by tokens
    scope: Hashable = None  # of a root, which is no real page


@dataclass(frozen=True)
class Allocation:
    """The pages for a sequence that is about to run."""

    pages: list[Page]
    num_cached: int  # positions that need no computing, once the copy is made
    copy: tuple[int, int] | None  # source and target


class PrefixCache:
    """Hands out pages, and remembers their tokens in a tree for each scope. Only the engine's thread uses it.

    Pages that nobody uses are *idle*: they stay in the tree until they are needed, or until more than `max_idle` are.
    """

    def __init__(self, pool: PagePool, max_idle: int, reuses: bool = True) -> None:
        self.pool = pool
        self.reuses = reuses
        self._max_idle = max_idle
        self._idle: dict[Page, None] = {}  # longest idle first; a page always comes before its parent
        self._roots: dict[Hashable, Page] = {}

    @property
    def num_available(self) -> int:
        return self.pool.num_free + len(self._idle)

    @property
    def num_used(self) -> int:
        return self.pool.num_taken - len(self._idle)

    def allocate(self, scope: Hashable, tokens: TokenList, reusable: int) -> Allocation | None:
        """Pages for all the tokens, reusing up to `reusable` cached positions. None if there is no room."""
        pages, partial, extra = self._match(scope, tokens, reusable)
        num_cached = len(pages) * self.pool.page_tokens + extra
        in_use_anyway = sum(1 for page in pages if page.users)
        if self.pool.needed(len(tokens)) - in_use_anyway > self.num_available:
            return None
        for page in pages:
            self._use(page)
        copy = None
        if partial is not None:
            target = self._continuation(partial, extra)
            copy = None if target.id == partial.id else (partial.id, target.id)
            pages.append(target)
        self.grow(pages, len(tokens))
        return Allocation(pages, num_cached, copy)

    def grow(self, pages: list[Page], tokens: int) -> bool:
        """Adds pages until they have room for so many tokens, or none are left."""
        while len(pages) * self.pool.page_tokens < tokens:
            if not self.num_available:
                return False
            pages.append(self._new_page())
        return True

    def commit(self, scope: Hashable, pages: list[Page], tokens: TokenList, start: int, stop: int) -> None:
        """Records that positions [start, stop) now hold their tokens. A full page gives way to an equal one."""
        if not self.reuses:
            return
        size = self.pool.page_tokens
        for index in range(start // size, self.pool.needed(stop)):
            page = pages[index]
            held = tokens.slice(index * size, min(stop, (index + 1) * size))
            if page.tokens == held:
                continue
            self._detach(page)
            parent = pages[index - 1] if index else self._root(scope)
            twin, shared = self._nearest(parent, held)
            if twin is not None and shared == size:
                self._use(twin)
                self.pool.put(page.id)
                pages[index] = twin
            else:
                page.tokens = held
                page.parent = parent
                insort(parent.children, page, key=_BY_TOKENS)

    def release(self, pages: list[Page]) -> None:
        """Gives up a sequence's pages, and empties the list."""
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0:
                self._idle[page] = None
                if page.parent is None or self._is_redundant(page, page.parent):
                    self._evict(page)
        pages.clear()
        self.evict_idle(self._max_idle)

    def evict_idle(self, keep: int) -> None:
        """Forgets the pages that have been idle for longest, until so many are left."""
        while len(self._idle) > keep:
            self._evict(next(iter(self._idle)))

    def _root(self, scope: Hashable) -> Page:
        return self._roots.setdefault(scope, Page(-1, scope=scope))

    def _match(self, scope: Hashable, tokens: TokenList, length: int) -> tuple[list[Page], Page | None, int]:
        """Of the first `length` tokens: their full pages, a page that holds some of the rest, and how many."""
        size = self.pool.page_tokens
        pages: list[Page] = []
        parent = self._roots.get(scope)
        while parent is not None:
            start = len(pages) * size
            parent, shared = self._nearest(parent, tokens.slice(start, min(start + size, length)))
            if parent is not None and shared < size:
                return pages, parent, shared
            if parent is not None:
                pages.append(parent)
        return pages, None, 0

    @staticmethod
    def _nearest(parent: Page, tokens: list[int]) -> tuple[Page | None, int]:
        """In sorted order, the child that shares the most with these tokens is next to where they would go."""
        place = bisect_left(parent.children, tokens, key=_BY_TOKENS)
        best = None
        most = 0
        for child in parent.children[max(place - 1, 0) : place + 1]:
            if (shared := common_length(child.tokens, tokens)) > most:
                best = child
                most = shared
        return best, most

    @staticmethod
    def _is_redundant(page: Page, parent: Page) -> bool:
        place = bisect_left(parent.children, page.tokens, key=_BY_TOKENS)
        neighbours = parent.children[place : place + 2]
        return any(other is not page and other.tokens[: len(page.tokens)] == page.tokens for other in neighbours)

    def _continuation(self, source: Page, count: int) -> Page:
        """A private page to hold the first `count` tokens of `source`: that very page, if nothing is lost."""
        if source.users == 0 and count == len(source.tokens):
            self._evict(source)
        # Should this evict the source, it gets the same id with its contents intact.
        return self._new_page()

    def _new_page(self) -> Page:
        if not self.pool.num_free:
            self._evict(next(iter(self._idle)))
        return Page(self.pool.take(), users=1)

    def _use(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1

    def _evict(self, page: Page) -> None:
        assert not page.children, "a page outlives its children"
        del self._idle[page]
        self._detach(page)
        self.pool.put(page.id)

    def _detach(self, page: Page) -> None:
        parent = page.parent
        if parent is not None:
            del parent.children[parent.children.index(page, bisect_left(parent.children, page.tokens, key=_BY_TOKENS))]
            if parent.id < 0 and not parent.children:
                del self._roots[parent.scope]
        page.parent = None
        page.tokens = []
