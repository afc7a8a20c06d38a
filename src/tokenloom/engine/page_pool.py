"""The ids of the cache's pages. vLLM calls this its BlockPool; here a block is a run of quantized weights."""

from collections.abc import Mapping

from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize


class PagePool:
    """The pages of one kind. A page is *resident*, and takes memory, from its first use until it is discarded."""

    def __init__(self, size: PoolSize) -> None:
        self.count = size.count
        self.page_bytes = size.page_bytes
        self.num_used = 0  # of those that are taken, the ones that running sequences hold; the rest can be evicted
        self._free: list[int] = []  # resident
        self._discarded: list[int] = []  # the lowest last, so that the pages in use stay close together
        self._untouched = 0  # ids from here up have never been used

    @property
    def num_resident(self) -> int:
        return self._untouched - len(self._discarded)

    @property
    def num_taken(self) -> int:
        return self.num_resident - len(self._free)

    def take(self) -> int:
        """The page that was put back last, with its contents intact, if any has been."""
        if self._free:
            return self._free.pop()
        if self._discarded:
            return self._discarded.pop()
        self._untouched += 1
        return self._untouched - 1

    def put(self, page: int) -> None:
        self._free.append(page)

    def discard_free(self) -> list[int]:
        """The free pages that are resident, whose memory the caller now has to give back."""
        pages = self._free
        self._free = []
        self._discarded = sorted(self._discarded + pages, reverse=True)
        return pages


class PagePools(dict[PageKind, PagePool]):
    """A pool for each kind of page. They draw on one budget, so no kind has to be given a share in advance."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__({kind: PagePool(size) for kind, size in layout.pools.items()})
        self.max_bytes: int | None = None  # in the pages that are taken

    @property
    def resident_bytes(self) -> int:
        return sum(pool.num_resident * pool.page_bytes for pool in self.values())

    @property
    def has_unused_memory(self) -> bool:
        return any(pool.num_resident > pool.num_taken for pool in self.values())

    def has_room(self, more: Mapping[PageKind, int]) -> bool:
        """Whether so many more pages can be used, once all that no sequence holds has been evicted."""
        return self._fit({kind: pool.num_used + more.get(kind, 0) for kind, pool in self.items()})

    def can_take(self, kind: PageKind) -> bool:
        """Whether there is a page of this kind with nothing evicted."""
        counts = {each: pool.num_taken for each, pool in self.items()}
        counts[kind] += 1
        return self._fit(counts)

    def _fit(self, counts: Mapping[PageKind, int]) -> bool:
        if any(count > self[kind].count for kind, count in counts.items()):
            return False
        return self.max_bytes is None or self.max_bytes >= sum(n * self[kind].page_bytes for kind, n in counts.items())
