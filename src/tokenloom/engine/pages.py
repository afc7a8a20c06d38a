"""The KV cache's pages: who uses each, and a prefix tree of what they hold."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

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
    pages: list[Page]
    cached: int  # positions that need no computing, once the copy is made
    copy: tuple[int, int] | None  # source and target


def common_length(first: list[int], second: list[int]) -> int:
    if first == second:
        return len(first)
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class PagePool:
    """Pages that nobody uses stay in the tree until they are needed, or until more than `idle_limit` are idle."""

    def __init__(self, count: int, page_tokens: int, idle_limit: int, reuses: bool = True) -> None:
        self.reuses = reuses
        self.count = count
        self.page_tokens = page_tokens
        self._idle_limit = idle_limit
        self._untouched = 0  # ids from here up have never been used, so their memory has never been touched
        self._free: list[int] = []
        self._idle: dict[Page, None] = {}  # longest idle first; a page always comes before its parent
        self._roots: dict[Hashable, Page] = {}

    @property
    def available(self) -> int:
        return self.count - self._untouched + len(self._free) + len(self._idle)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def allocate(self, scope: Hashable, tokens: list[int], reusable: int) -> Allocation | None:
        """Pages for all the tokens, reusing up to `reusable` cached positions. None if there is no room."""
        pages, partial, extra = self._match(scope, tokens[:reusable])
        cached = len(pages) * self.page_tokens + extra
        if self.needed(len(tokens)) - sum(page.users > 0 for page in pages) > self.available:
            return None
        for page in pages:
            self._use(page)
        copy = None
        if partial is not None:
            target = self._continuation(partial, extra)
            copy = None if target.id == partial.id else (partial.id, target.id)
            pages.append(target)
        self.grow(pages, len(tokens))
        return Allocation(pages, cached, copy)

    def grow(self, pages: list[Page], tokens: int) -> bool:
        """Adds pages until they have room for so many tokens, or none are left."""
        while len(pages) * self.page_tokens < tokens:
            if not self.available:
                return False
            pages.append(self._allocate())
        return True

    def commit(self, scope: Hashable, pages: list[Page], tokens: list[int], start: int, stop: int) -> None:
        """Records that positions [start, stop) now hold their tokens. A full page gives way to an equal one."""
        size = self.page_tokens
        for index in range(start // size, self.needed(stop) if self.reuses else 0):
            page, held = pages[index], tokens[index * size : min(stop, (index + 1) * size)]
            if page.tokens == held:
                continue
            self._detach(page)
            parent = pages[index - 1] if index else self._root(scope)
            twin, shared = self._nearest(parent, held)
            if twin is not None and shared == size:
                self._use(twin)
                self._free.append(page.id)
                pages[index] = twin
            else:
                page.tokens, page.parent = held, parent
                insort(parent.children, page, key=_BY_TOKENS)

    def release(self, pages: list[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0:
                self._idle[page] = None
                if page.parent is None or self._is_redundant(page, page.parent):
                    self._evict(page)
        pages.clear()
        while len(self._idle) > self._idle_limit:
            self._evict(next(iter(self._idle)))

    def _root(self, scope: Hashable) -> Page:
        return self._roots.setdefault(scope, Page(-1, scope=scope))

    def _match(self, scope: Hashable, tokens: list[int]) -> tuple[list[Page], Page | None, int]:
        """The full pages that begin these tokens, then a page that holds some of the rest, and how many."""
        pages: list[Page] = []
        parent = self._roots.get(scope)
        while parent is not None:
            start = len(pages) * self.page_tokens
            parent, shared = self._nearest(parent, tokens[start : start + self.page_tokens])
            if parent is not None and shared < self.page_tokens:
                return pages, parent, shared
            if parent is not None:
                pages.append(parent)
        return pages, None, 0

    @staticmethod
    def _nearest(parent: Page, tokens: list[int]) -> tuple[Page | None, int]:
        """In sorted order, the child that shares the most with these tokens is next to where they would go."""
        place = bisect_left(parent.children, tokens, key=_BY_TOKENS)
        best, most = None, 0
        for child in parent.children[max(place - 1, 0) : place + 1]:
            if (shared := common_length(child.tokens, tokens)) > most:
                best, most = child, shared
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
        return self._allocate()

    def _allocate(self) -> Page:
        if not self._free and self._untouched < self.count:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self._evict(next(iter(self._idle)))
        return Page(self._free.pop(), users=1)

    def _use(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.users += 1

    def _evict(self, page: Page) -> None:
        assert not page.children, "a page outlives its children"
        del self._idle[page]
        self._detach(page)
        self._free.append(page.id)

    def _detach(self, page: Page) -> None:
        parent = page.parent
        if parent is not None:
            del parent.children[parent.children.index(page, bisect_left(parent.children, page.tokens, key=_BY_TOKENS))]
            if parent.id < 0 and not parent.children:
                del self._roots[parent.scope]
        page.parent, page.tokens = None, []
