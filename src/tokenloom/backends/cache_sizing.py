"""Decides how many pages of each kind the native backend has ids for, and how long a sequence may get."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace

from tokenloom._kernels import MAX_ROLLBACK, PAGE_TOKENS
from tokenloom.backends.protocol import Capacity
from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize
from tokenloom.errors import SetupError

_MOST_CHECKPOINTS = 4096


def fit_cache(
    capacity: Capacity, context: int, page_bytes: Mapping[PageKind, int], window: int
) -> tuple[CacheLayout, int]:
    """The layout, and as much of the context as fits.

    A page takes no memory until it is used, so each kind has ids enough to use all of the memory by itself.
    """
    pages = capacity.pages(context, PAGE_TOKENS)
    full, windows, states = (PoolSize(0, page_bytes[kind]) for kind in PageKind)
    layout = CacheLayout(PAGE_TOKENS, full, windows, states, window, MAX_ROLLBACK, capacity.max_block)

    context = min(context, pages * PAGE_TOKENS)
    if capacity.cache_bytes is not None:
        context = bisect_right(range(1, context + 1), capacity.cache_bytes, key=layout.bytes_for)
    if context == 0:
        raise SetupError("the model's weights leave no memory for its KV cache")

    def sized(size: PoolSize, count: int) -> PoolSize:
        return replace(size, count=capacity.fitting(count, size.page_bytes) if size.page_bytes else count)

    holders = capacity.sequences + min(layout.checkpoints_for(pages * PAGE_TOKENS), _MOST_CHECKPOINTS)
    return replace(
        layout,
        full=sized(full, pages),
        windows=sized(windows, min(holders * layout.window_pages_for(context), 2 * pages) if window else 0),
        states=sized(states, holders if states.page_bytes else 0),
    ), context
