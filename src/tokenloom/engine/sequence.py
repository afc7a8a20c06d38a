"""One choice as the scheduler sees it."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.engine.prefix_cache import PageTable
from tokenloom.engine.prompt_images import PromptImages
from tokenloom.engine.token_list import TokenList

_NEAR = 16  # positions that are cheaper to compute again than to keep another checkpoint for


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """Once it has been added, only the scheduler writes it.

    Between steps, `num_computed <= wanted_from < len(tokens)`.
    """

    tokens: TokenList
    wanted_from: int  # the first position whose logits are still needed; a cache hit stops short of it
    num_settled: int  # positions that are not going to be taken back; a recurrent state stays behind the rest
    scope: Hashable = None  # prefixes are shared only within a scope
    owner: Hashable = None  # owners get equal numbers of running sequences
    priority: int = 0  # lower runs first
    draft_tokens: list[int] = field(default_factory=list)  # what may follow the tokens
    checkpoints: dict[int, CheckpointReason] = field(default_factory=dict)  # where a later prompt may want to resume
    max_length: int = sys.maxsize  # with the whole answer
    images: PromptImages | None = None  # their rows are negative numbers among the tokens
    ready_until: int = sys.maxsize  # where an image begins that has yet to be encoded; the ImageQueue writes it
    is_restoring: bool = False  # its next positions are being read from disk, so it gets no rows
    num_computed: int = 0  # positions that its pages hold
    num_cached: int = 0  # positions that the prefix cache supplied when it was last admitted
    arrival: int = 0
    awaited: tuple[PageTable, int] | None = None  # whose checkpoint it waits for, and the position
    table: PageTable = field(init=False)  # empty unless it is running

    def __post_init__(self) -> None:
        self.table = PageTable(self.scope, self.tokens)

    @property
    def is_running(self) -> bool:
        return bool(self.table.pages)

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def queue(self) -> tuple[int, Hashable]:
        return self.priority, self.owner

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_ready(self) -> int:
        """Of the uncomputed tokens, those that a step could take now."""
        return 0 if self.is_restoring else max(min(len(self.tokens), self.ready_until) - self.num_computed, 0)

    @property
    def num_valid(self) -> int:
        """Computed positions whose tokens still stand: fewer than were computed, just after a banned string."""
        return min(self.num_computed, len(self.tokens))

    def block_at(self, position: int) -> range:
        """A step has to go to the end of this range, if it has the row at this position."""
        return self.images.block_at(position) if self.images else range(position, position + 1)

    def reset(self) -> None:
        """Call it once its pages have been released."""
        self.table = PageTable(self.scope, self.tokens)
        self.num_computed = 0
        self.draft_tokens = []
        self.is_restoring = False

    def want_checkpoint_near(self, position: int) -> int:
        """Asks for one at this position, unless one is still to come just before. Returns where it is going to be."""
        first = max(position - _NEAR, self.table.base + 1)
        near = [other for other in self.checkpoints if first <= other <= position]
        if not near:
            self.checkpoints[position] = CheckpointReason.SHARED
        return max(near, default=position)


class StepResult(NamedTuple):
    """What a step has made of one sequence."""

    num_kept: int  # tokens of its output that stand: fewer than it had, after a banned string
    new_tokens: list[int]
    wanted_from: int
    num_settled: int
    draft_tokens: list[int]
    finished: bool
