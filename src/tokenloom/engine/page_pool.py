"""The ids of the KV cache's pages. vLLM calls this its BlockPool; here a block is a run of quantized weights."""


class PagePool:
    """A page is *resident*, and takes memory, from its first use until it is discarded."""

    def __init__(self, count: int, page_tokens: int) -> None:
        self.count = count
        self.page_tokens = page_tokens
        self.max_resident = count  # lower while other models hold the memory
        self._free: list[int] = []  # resident
        self._discarded: list[int] = []  # the lowest last, so that the pages in use stay close together
        self._untouched = 0  # ids from here up have never been used

    @property
    def num_resident(self) -> int:
        return self._untouched - len(self._discarded)

    @property
    def num_taken(self) -> int:
        return self.num_resident - len(self._free)

    @property
    def num_free(self) -> int:
        """How many times `take` would succeed."""
        return len(self._free) + max(min(self.max_resident, self.count) - self.num_resident, 0)

    @property
    def has_unused_memory(self) -> bool:
        return bool(self._free)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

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
