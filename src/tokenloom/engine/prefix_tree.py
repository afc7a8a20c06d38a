"""What the full pages hold, as a tree of token sequences for each scope."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom.engine.token_list import TokenList, common_length

_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Page:
    """Only a page that is filled is ever shared or has children. One that is partly filled can only be copied."""

    id: int
    users: int = 0
    tokens: list[int] = field(default_factory=list)  # what the tree says it holds
    parent: "Page | None" = None  # None while it is outside the tree
    children: "list[Page]" = field(default_factory=list)  # sorted by tokens
    scope: Hashable = None  # of a root, which is no real page


class PrefixTree:
    """It only remembers. Who uses a page, and when it is forgotten, is for the PrefixCache to say."""

    def __init__(self, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._roots: dict[Hashable, Page] = {}

    def root(self, scope: Hashable) -> Page:
        return self._roots.setdefault(scope, Page(-1, scope=scope))

    def match(self, scope: Hashable, tokens: TokenList, length: int) -> tuple[list[Page], int]:
        """The pages that hold the longest start of the first `length` tokens, and how long that start is."""
        size = self._page_tokens
        pages: list[Page] = []
        num_matched = 0
        parent = self._roots.get(scope)
        while parent is not None and num_matched == len(pages) * size:
            parent, shared = _nearest(parent, tokens.slice(num_matched, min(num_matched + size, length)))
            if parent is not None:
                pages.append(parent)
                num_matched += shared
        return pages, num_matched

    def insert(self, page: Page, parent: Page, tokens: list[int]) -> Page:
        """Records what a page holds now, and returns it. If a filled page with those tokens exists, it returns that."""
        _detach(page)
        twin, shared = _nearest(parent, tokens)
        if twin is not None and shared == self._page_tokens:
            return twin
        page.tokens = tokens
        page.parent = parent
        insort(parent.children, page, key=_BY_TOKENS)
        return page

    def remove(self, page: Page) -> Page | None:
        """If that leaves its scope empty, the root goes too, and is returned."""
        parent = page.parent
        _detach(page)
        if parent is None or parent.id >= 0 or parent.children:
            return None
        return self._roots.pop(parent.scope)

    @staticmethod
    def is_redundant(page: Page) -> bool:
        """Whether the tree would match as much without it."""
        if page.parent is None:
            return True
        place = bisect_left(page.parent.children, page.tokens, key=_BY_TOKENS)
        neighbours = page.parent.children[place : place + 2]
        return any(other is not page and other.tokens[: len(page.tokens)] == page.tokens for other in neighbours)


def _detach(page: Page) -> None:
    assert not page.children, "a page outlives its children"
    if page.parent is not None:
        siblings = page.parent.children
        del siblings[siblings.index(page, bisect_left(siblings, page.tokens, key=_BY_TOKENS))]
    page.parent = None
    page.tokens = []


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
