"""The kinds of cache that a model's layers keep, in the numbers that a backend and the scheduler agree on."""

import enum
from dataclasses import dataclass

# Checkpoints at regular intervals may add this share to the memory of the full pages, or else this much for a token.
_CHECKPOINT_SHARE = 0.25
_CHECKPOINT_BYTES_FOR_A_TOKEN = 1024
_LEAST_CHECKPOINTS = 32  # a conversation keeps about five


class PageKind(enum.IntEnum):
    """Each kind has ids of its own. A page holds all the layers of its kind."""

    FULL = 0  # keys and values that are kept for every position
    WINDOW = 1  # those of sliding layers, which are freed behind the window
    STATE = 2  # one sequence's recurrent state


@dataclass(frozen=True)
class PoolSize:
    """The pages of one kind."""

    count: int = 0
    page_bytes: int = 0  # the machine's memory that one takes from its first use until it is discarded


@dataclass(frozen=True)
class CacheLayout:
    """A backend that stores each sequence whole declares full pages as long as its context.

    Every sequence has full pages, since the prefix tree is made of them. They take no memory if no layer uses them.
    """

    page_tokens: int
    full: PoolSize
    windows: PoolSize = PoolSize()
    states: PoolSize = PoolSize()
    window: int = 0  # positions that the widest sliding layer sees; 0 if there is none
    max_rollback: int = 0  # positions that a window or a state can be taken back by
    max_block: int = 0  # rows that may have to be computed in one step, as those of an image that sees all of itself

    @property
    def pools(self) -> dict[PageKind, PoolSize]:
        return {PageKind.FULL: self.full, PageKind.WINDOW: self.windows, PageKind.STATE: self.states}

    @property
    def needs_checkpoints(self) -> bool:
        """Whether a sequence can be resumed only where its window and its state have been kept."""
        return bool(self.window or self.states.count)

    @property
    def checkpoint_interval(self) -> int:
        """Positions between the checkpoints that are taken for no other reason: the larger they are, the fewer."""
        checkpoint_bytes = self.states.page_bytes + self.pages_for(self.window) * self.windows.page_bytes
        allowed = max(self.full.page_bytes * _CHECKPOINT_SHARE, self.page_tokens * _CHECKPOINT_BYTES_FOR_A_TOKEN)
        return self.page_tokens * (1 + int(checkpoint_bytes / allowed))

    def checkpoints_for(self, tokens: int) -> int:
        """How many checkpoints go with a prefix cache of this size."""
        return _LEAST_CHECKPOINTS + 2 * tokens // self.checkpoint_interval

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_window_page(self, position: int) -> int:
        """The index of the first page that a sliding layer reads for the row at this position."""
        return max(position + 1 - self.window, 0) // self.page_tokens

    def window_pages_for(self, tokens: int) -> int:
        """The most that a sequence of this length has to hold at once."""
        if not self.window:
            return 0
        return min(self.pages_for(tokens), self.pages_for(self.window + self.max_rollback + self.max_block) + 1)

    def bytes_for(self, tokens: int) -> int:
        """The least memory in which a sequence of this length can run."""
        full_bytes = self.pages_for(tokens) * self.full.page_bytes
        return full_bytes + self.window_pages_for(tokens) * self.windows.page_bytes + self.states.page_bytes
