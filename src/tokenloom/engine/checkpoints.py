"""The places from which a model with sliding or recurrent layers can resume.

Full pages can be cut anywhere. A window's earlier pages have been freed, and a state cannot be unwound, so those two
are kept at chosen positions, and a match in the prefix tree backs off to the deepest of them.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.engine.prefix_tree import Page
from tokenloom.engine.token_list import TokenList, common_length

_KEPT_FOR_EACH_REASON = 2  # along one conversation: enough to redo its last turn


class CheckpointReason(enum.IntEnum):
    """Why a checkpoint was taken. The higher, the longer it is likely to be of use."""

    PAUSED = 0  # a sequence stopped unfinished. Whoever resumes there takes it over, which spares a copy.
    STEP = 1  # the end of an answer or of a tool's result, from which the next request usually goes on
    QUESTION = 2  # either end of a user's message; at the next one, templates drop the thinking since
    SHARED = 3  # a system prompt's end, a place where two prompts parted, or a regular interval


@dataclass(eq=False, slots=True)
class WindowPage:
    """Sequences and checkpoints share it. It is freed when it has neither."""

    id: int
    users: int = 0
    checkpoints: int = 0


@dataclass(eq=False, slots=True)
class Checkpoint:
    """A sequence's window and state. They serve every position from `base` to the end of `tokens`."""

    anchor: Page  # the last filled page before `base`, or the tree's root
    offset: int  # the position after the anchor
    tokens: list[int]  # from `offset` on
    base: int
    state: int | None
    window: list[WindowPage]
    window_start: int  # the index of the first of those pages in its sequence
    reason: CheckpointReason

    @property
    def end(self) -> int:
        return self.offset + len(self.tokens)

    def reach(self, tokens: TokenList, length: int) -> int:
        """The deepest position up to `length` at which these tokens, which match the anchor, can resume; or 0."""
        reach = self.offset + common_length(self.tokens, tokens.slice(self.offset, min(self.end, length)))
        return reach if reach >= self.base else 0

    def covers(self, other: "Checkpoint") -> bool:
        """Whether it serves all that another one at the same anchor does."""
        return self.base <= other.base and self.tokens[: len(other.tokens)] == other.tokens


def outdated(path: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Of the checkpoints that a prompt has matched, in order, those that its conversation has left behind.

    Without this, each turn would keep a window or a state, and a long tool loop would push out everyone else's.
    """
    found = []
    for reason in (CheckpointReason.STEP, CheckpointReason.QUESTION):
        found += [checkpoint for checkpoint in path if checkpoint.reason is reason][:-_KEPT_FOR_EACH_REASON]
    return found
