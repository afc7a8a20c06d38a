"""Decides what each step computes.

There is one rule and no phases: a sequence gets its uncomputed tokens and its drafts, as far as the step's
budget and the cache allow. Prefill in chunks, decoding, a prefix hit, forced text and speculation are all that.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from tokenloom.engine.prefix_cache import Page, PrefixCache
from tokenloom.engine.token_list import TokenList, common_length

_WORTH_WAITING_FOR = 16  # tokens of a common prefix that another sequence is about to compute
_MOST_PASSED_OVER = 256  # sequences in one step that wait for a prefix; it bounds the time to schedule
# Rows of logits in a step, beyond one for each sequence. Each is a megabyte of memory on a large vocabulary, and is
# read in Python, whose time the step's budget does not count.
_MOST_EXTRA_LOGITS = 128
_BY_ARRIVAL = attrgetter("arrival")


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """One choice as the scheduler sees it. Once it has been added, only the scheduler writes it.

    Between steps, `num_computed <= wanted_from < len(tokens)`.
    """

    tokens: TokenList
    wanted_from: int  # the first position whose logits are still needed; a cache hit stops short of it
    scope: Hashable = None  # prefixes are shared only within a scope
    owner: Hashable = None  # owners get equal numbers of running sequences
    priority: int = 0  # lower runs first
    draft_tokens: list[int] = field(default_factory=list)  # what may follow the tokens
    num_computed: int = 0  # positions whose keys and values its pages hold
    num_cached: int = 0  # positions that the prefix cache supplied when it was last admitted
    pages: list[Page] = field(default_factory=list)
    arrival: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def queue(self) -> tuple[int, Hashable]:
        return self.priority, self.owner

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed


class StepResult(NamedTuple):
    """What a step has made of one sequence."""

    num_kept: int  # tokens of its output that stand: fewer than it had, after a banned string
    new_tokens: list[int]
    wanted_from: int
    draft_tokens: list[int]
    finished: bool


@dataclass
class StepPlan:
    """What the backend has to do in one step."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first, in this order
    num_scheduled_tokens: dict[ScheduledSequence, int] = field(default_factory=dict)
    short_of_pages: bool = False  # a sequence waits, or has been preempted, for want of them


class Scheduler:
    """Only the engine's thread uses it. A sequence is running, with pages, or waiting, with none.

    The cache must hold the longest sequence. The best-ranked one then always advances, so all of them end.
    """

    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self.cache = cache
        self.max_running = max_running
        self.running: list[ScheduledSequence] = []
        self.preemptions = 0
        # One queue for each priority and owner, so that picking the next is quick however many wait.
        self._queues: dict[tuple[int, Hashable], list[ScheduledSequence]] = {}
        self._arrivals = 0

    @property
    def waiting(self) -> list[ScheduledSequence]:
        return [sequence for queue in self._queues.values() for sequence in queue]

    def add(self, sequence: ScheduledSequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        self._enqueue(sequence)

    def remove(self, sequence: ScheduledSequence) -> None:
        """It may be added again. What its pages held then comes back as a hit, if the prefix cache still has it."""
        if sequence.pages:
            self._stop(sequence)
        else:
            self._dequeue(sequence)

    def schedule(self, token_budget: int) -> StepPlan:
        """The caller has to run the plan, and `update` or `remove` each of its sequences, before it asks again."""
        plan = StepPlan()
        self._make_room(plan)
        self._admit(plan)
        self._assign_tokens(plan, token_budget)
        self._assign_drafts(plan, token_budget)
        self._limit_logits(plan)
        return plan

    def update(self, sequence: ScheduledSequence, fed: list[int], result: StepResult) -> None:
        """Takes a step's result. `fed` is what the backend was given, drafts included. A finished sequence leaves."""
        sequence.tokens.output[result.num_kept :] = result.new_tokens
        sequence.wanted_from = result.wanted_from
        start = sequence.num_computed
        if num_valid := common_length(fed, sequence.tokens.slice(start, start + len(fed))):
            sequence.num_computed += num_valid
            self.cache.commit(sequence.scope, sequence.pages, sequence.tokens, start, sequence.num_computed)
        if result.finished:
            self._stop(sequence)
        elif sequence.wanted_from < sequence.num_computed:
            # It has gone back, and others may share the pages that it would write over. So it starts afresh.
            self._stop(sequence)
            self._enqueue(sequence)
        else:
            sequence.draft_tokens = result.draft_tokens

    def _enqueue(self, sequence: ScheduledSequence) -> None:
        insort(self._queues.setdefault(sequence.queue, []), sequence, key=_BY_ARRIVAL)

    def _dequeue(self, sequence: ScheduledSequence) -> None:
        queue = self._queues[sequence.queue]
        del queue[bisect_left(queue, sequence.arrival, key=_BY_ARRIVAL)]
        if not queue:
            del self._queues[sequence.queue]

    def _stop(self, sequence: ScheduledSequence) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence.pages)
        sequence.num_computed = 0
        sequence.draft_tokens = []

    def _make_room(self, plan: StepPlan) -> None:
        """Gives each running sequence pages for its new tokens, at the expense of the worst-ranked."""
        self.running.sort(key=lambda sequence: sequence.rank)
        for sequence in list(self.running):
            while sequence.pages and not self.cache.grow(sequence.pages, len(sequence.tokens)):
                victim = self.running[-1]
                self._stop(victim)
                self._enqueue(victim)
                self.preemptions += 1
                plan.short_of_pages = True

    def _admit(self, plan: StepPlan) -> None:
        """Starts waiting sequences in order, until one finds neither room nor a victim."""
        established = list(self.running)
        set_aside: list[ScheduledSequence] = []  # they go back to their queues afterwards
        while self._queues and len(set_aside) < _MOST_PASSED_OVER:
            load = Counter(sequence.owner for sequence in self.running)
            heads = (queue[0] for queue in self._queues.values())
            sequence = min(heads, key=lambda head: (head.priority, load[head.owner], head.arrival))
            victim = _victim(sequence, established, load)
            has_slot = len(self.running) < self.max_running
            if not has_slot and victim is None:
                break
            if self._awaits_prefix(sequence):
                self._dequeue(sequence)
                set_aside.append(sequence)
            elif has_slot and self._start(sequence, plan):
                self._dequeue(sequence)
            elif victim is not None:
                established.remove(victim)
                self._stop(victim)
                set_aside.append(victim)
                self.preemptions += 1
            else:
                plan.short_of_pages = True
                break
        for sequence in set_aside:
            self._enqueue(sequence)

    def _awaits_prefix(self, sequence: ScheduledSequence) -> bool:
        """Whether a running sequence is about to compute a stretch of this one's tokens."""
        if not self.cache.reuses:
            return False
        for other in self.running:
            end = other.num_computed + _WORTH_WAITING_FOR
            in_reach = end <= min(len(other.tokens), sequence.wanted_from)
            if in_reach and other.scope == sequence.scope and sequence.tokens.begins_like(other.tokens, end):
                return True
        return False

    def _start(self, sequence: ScheduledSequence, plan: StepPlan) -> bool:
        allocation = self.cache.allocate(sequence.scope, sequence.tokens, sequence.wanted_from)
        if allocation is None:
            return False
        sequence.pages = allocation.pages
        sequence.num_computed = allocation.num_cached
        sequence.num_cached = allocation.num_cached
        if allocation.copy:
            plan.copies.append(allocation.copy)
        self.running.append(sequence)
        return True

    def _assign_tokens(self, plan: StepPlan, token_budget: int) -> None:
        """Every decoding sequence gets its row. Short prompts go next, but the best-ranked one keeps a quarter."""
        counts = plan.num_scheduled_tokens
        prefilling = []
        for sequence in self.running:
            if sequence.num_uncomputed == 1:
                counts[sequence] = 1
            else:
                prefilling.append(sequence)
        if not prefilling:
            return
        eldest = min(prefilling, key=lambda sequence: sequence.rank)
        counts[eldest] = min(eldest.num_uncomputed, max(token_budget // 4, 1))
        left = token_budget - sum(counts.values())
        for sequence in sorted(prefilling, key=lambda sequence: (sequence.priority, sequence.num_uncomputed)):
            has = counts.get(sequence, 0)
            more = min(sequence.num_uncomputed - has, left)
            if more > 0:
                counts[sequence] = has + more
                left -= more

    def _assign_drafts(self, plan: StepPlan, token_budget: int) -> None:
        """Drafts get what is left of the budget and of the pages."""
        counts = plan.num_scheduled_tokens
        left = token_budget - sum(counts.values())
        for sequence in counts:
            if sequence.draft_tokens and left > 0 and counts[sequence] == sequence.num_uncomputed:
                length = len(sequence.tokens) + min(len(sequence.draft_tokens), left)
                self.cache.grow(sequence.pages, length)
                more = min(length, len(sequence.pages) * self.cache.pool.page_tokens) - len(sequence.tokens)
                counts[sequence] += more
                left -= more

    def _limit_logits(self, plan: StepPlan) -> None:
        counts = plan.num_scheduled_tokens
        left = _MOST_EXTRA_LOGITS
        for sequence in counts:
            through_first = sequence.wanted_from + 1 - sequence.num_computed
            if counts[sequence] > through_first:
                extra = min(counts[sequence] - through_first, left)
                counts[sequence] = through_first + extra
                left -= extra


def _victim(
    newcomer: ScheduledSequence, candidates: list[ScheduledSequence], load: Counter[Hashable]
) -> ScheduledSequence | None:
    """A sequence that has less right to run: by priority, or because its owner has more than a fair share."""
    worst = max(candidates, key=lambda other: (other.priority, load[other.owner], other.arrival), default=None)
    if worst is None or (worst.priority, load[worst.owner]) <= (newcomer.priority, load[newcomer.owner] + 1):
        return None
    return worst
