"""Decides what each step computes.

There is one rule and no phases: a sequence gets its uncomputed tokens and its drafts, as far as the step's
budget and the cache allow. Prefill in chunks, decoding, a prefix hit, forced text and speculation are all that.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from tokenloom.engine.pages import Page, PagePool

_WORTH_WAITING_FOR = 16  # tokens of a common prefix that another sequence is about to compute


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    tokens: list[int]
    wanted_from: int  # the first position whose logits are still needed; a cache hit stops short of it
    scope: Hashable = None  # prefixes are shared only within a scope
    owner: Hashable = None  # owners get equal numbers of running sequences
    priority: int = 0  # lower runs first
    draft_tokens: list[int] = field(default_factory=list)  # what may follow the tokens
    computed: int = 0
    cached: int | None = None  # positions that the cache supplied when it first ran
    pages: list[Page] = field(default_factory=list)
    arrival: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.computed


@dataclass
class Plan:
    copies: list[tuple[int, int]] = field(default_factory=list)  # pages to copy first, in this order
    num_scheduled_tokens: dict[ScheduledSequence, int] = field(default_factory=dict)  # positions to compute


class Scheduler:
    """The cache must hold the longest sequence. The best-ranked one then always advances, so all of them end."""

    def __init__(self, pages: PagePool, max_running: int) -> None:
        self.pages = pages
        self.running: list[ScheduledSequence] = []
        self.waiting: dict[ScheduledSequence, None] = {}
        self.preemptions = 0
        self._max_running = max_running
        self._arrivals = 0

    def add(self, sequence: ScheduledSequence) -> None:
        self._arrivals += 1
        sequence.arrival = self._arrivals
        self.waiting[sequence] = None

    def remove(self, sequence: ScheduledSequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self.pages.release(sequence.pages)
            sequence.computed, sequence.draft_tokens = 0, []

    def restart(self, sequence: ScheduledSequence) -> None:
        """Gives up a sequence's pages, as it must when its tokens change. What still matches comes back as a hit."""
        self.remove(sequence)
        self.waiting[sequence] = None

    def advance(self, sequence: ScheduledSequence, computed: int) -> None:
        """Records that the cache now holds the sequence's tokens up to `computed`."""
        self.pages.commit(sequence.scope, sequence.pages, sequence.tokens, sequence.computed, computed)
        sequence.computed = computed

    def schedule(self, budget: int) -> Plan:
        plan = Plan()
        self._make_room()
        self._admit(plan)
        self._assign_tokens(plan, budget)
        return plan

    def _preempt(self, sequence: ScheduledSequence) -> None:
        self.preemptions += 1
        self.restart(sequence)

    def _make_room(self) -> None:
        self.running.sort(key=lambda sequence: sequence.rank)
        for sequence in list(self.running):
            while sequence not in self.waiting and not self.pages.grow(sequence.pages, len(sequence.tokens)):
                self._preempt(self.running[-1])

    def _admit(self, plan: Plan) -> None:
        # One queue for each owner and priority, so that picking the next is quick however many wait.
        queues: dict[tuple[int, Hashable], list[ScheduledSequence]] = {}
        for sequence in sorted(self.waiting, key=lambda waiting: -waiting.arrival):
            queues.setdefault((sequence.priority, sequence.owner), []).append(sequence)
        settled = list(self.running)
        while queues:
            load = Counter(sequence.owner for sequence in self.running)
            key = min(queues, key=lambda key: (key[0], load[key[1]], queues[key][-1].arrival))
            sequence = queues[key].pop()
            if not queues[key]:
                del queues[key]
            if self.pages.reuses and self._awaits_prefix(sequence):
                continue
            while len(self.running) >= self._max_running or not self._start(sequence, plan):
                victim = self._victim(sequence, settled)
                if victim is None:
                    return
                settled.remove(victim)
                self._preempt(victim)

    def _victim(self, newcomer: ScheduledSequence, candidates: list[ScheduledSequence]) -> ScheduledSequence | None:
        """A sequence that has less right to run: by priority, or because its owner has more than a fair share."""
        load = Counter(sequence.owner for sequence in self.running)
        worst = max(candidates, key=lambda other: (other.priority, load[other.owner], other.arrival), default=None)
        if worst is None or (worst.priority, load[worst.owner]) <= (newcomer.priority, load[newcomer.owner] + 1):
            return None
        return worst

    def _awaits_prefix(self, sequence: ScheduledSequence) -> bool:
        for other in self.running:
            end = other.computed + _WORTH_WAITING_FOR
            in_reach = end <= min(len(other.tokens), sequence.wanted_from) and other.scope == sequence.scope
            if (
                in_reach
                and other.tokens[end - 1] == sequence.tokens[end - 1]
                and other.tokens[:end] == sequence.tokens[:end]
            ):
                return True
        return False

    def _start(self, sequence: ScheduledSequence, plan: Plan) -> bool:
        allocation = self.pages.allocate(sequence.scope, sequence.tokens, sequence.wanted_from)
        if allocation is None:
            return False
        sequence.pages, sequence.computed = allocation.pages, allocation.cached
        if sequence.cached is None:
            sequence.cached = allocation.cached
        if allocation.copy:
            plan.copies.append(allocation.copy)
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _assign_tokens(self, plan: Plan, budget: int) -> None:
        """Short work goes first, but the best-ranked long one keeps a quarter of the budget. Drafts go last."""
        num_scheduled_tokens = plan.num_scheduled_tokens
        for sequence in self.running:
            if sequence.num_uncomputed == 1:
                num_scheduled_tokens[sequence] = 1
        behind = sorted((s for s in self.running if s.num_uncomputed > 1), key=lambda s: (s.priority, s.num_uncomputed))
        left = budget - len(num_scheduled_tokens)
        if behind:
            eldest = min(behind, key=lambda sequence: sequence.rank)
            num_scheduled_tokens[eldest] = min(eldest.num_uncomputed, max(budget // 4, 1))
            left -= num_scheduled_tokens[eldest]
        for sequence in behind:
            if (more := min(sequence.num_uncomputed - num_scheduled_tokens.get(sequence, 0), left)) > 0:
                num_scheduled_tokens[sequence] = num_scheduled_tokens.get(sequence, 0) + more
                left -= more
        for sequence in num_scheduled_tokens:
            if sequence.draft_tokens and left > 0 and num_scheduled_tokens[sequence] == sequence.num_uncomputed:
                wanted = len(sequence.tokens) + min(len(sequence.draft_tokens), left)
                self.pages.grow(sequence.pages, wanted)
                more = min(wanted, len(sequence.pages) * self.pages.page_tokens) - len(sequence.tokens)
                num_scheduled_tokens[sequence] += more
                left -= more
