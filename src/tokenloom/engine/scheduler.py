"""Decides what each step computes.

There is one rule and no phases: a sequence gets its uncomputed tokens and its drafts, as far as the step's
budget and the cache allow. Prefill in chunks, decoding, a prefix hit, forced text and speculation are all that.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.engine.prefix_cache import PageCopy, PrefixCache
from tokenloom.engine.sequence import ScheduledSequence, StepResult
from tokenloom.engine.token_list import common_length

_WORTH_WAITING_FOR = 16  # tokens of a common prefix that another sequence is about to compute
_MOST_PASSED_OVER = 256  # sequences in one step that wait for a prefix; it bounds the time to schedule
# Rows of logits in a step, beyond one for each sequence. Each is a megabyte of memory on a large vocabulary, and is
# read in Python, whose time the step's budget does not count.
_MOST_EXTRA_LOGITS = 128
_MOST_WINDOW_ROWS = 512  # of one sequence in a step. Each takes a window page's memory until the step has ended.
_BY_ARRIVAL = attrgetter("arrival")


@dataclass
class StepPlan:
    """What the backend has to do in one step."""

    copies: list[PageCopy] = field(default_factory=list)  # pages to copy first, in this order
    num_scheduled_tokens: dict[ScheduledSequence, int] = field(default_factory=dict)
    # For sequences whose next token is drawn in this step: how many drafts they have pages and budget for. A model's
    # drafts may take the place of those that are scheduled.
    draft_room: dict[ScheduledSequence, int] = field(default_factory=dict)
    short_of_pages: bool = False  # a sequence waits, or has been preempted, for want of them


class Scheduler:
    """Only the engine's thread uses it. A sequence is running, with pages, or waiting, with none.

    The cache must hold the longest sequence. The best-ranked one then always advances, so all of them end.
    """

    def __init__(self, cache: PrefixCache, max_running: int, lookahead: int = 0) -> None:
        self.cache = cache
        self.max_running = max_running
        self.lookahead = lookahead  # drafts that a model may make for a sequence, once its step is planned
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
        if sequence.is_running:
            self._stop(sequence)
        else:
            self._dequeue(sequence)

    def admit(self) -> StepPlan:
        """The first half of planning a step: it settles which sequences run, and gives them their pages."""
        plan = StepPlan()
        self._make_room(plan)
        self._admit(plan)
        return plan

    def skip_to(self, sequence: ScheduledSequence, position: int) -> bool:
        """Between the halves: takes a sequence on to a position up to `wanted_from`, unless there is no room.

        The caller has filled its full pages that far, and then has to fill its window and its state.
        """
        if not self.cache.skip(sequence.table, sequence.num_computed, position):
            return False
        sequence.num_computed = position
        sequence.num_cached = position
        return True

    def assign(self, plan: StepPlan, token_budget: int) -> None:
        """The second half: it shares out the step's rows.

        The caller has to run the plan, and `update` or `remove` each of its sequences, before it admits again.
        """
        self._assign_tokens(plan, token_budget)
        self._fit_windows(plan)
        self._assign_drafts(plan, token_budget)
        spare_logits = self._limit_logits(plan)
        self._keep_blocks_whole(plan)
        if self.lookahead:
            self._assign_draft_room(plan, min(token_budget - sum(plan.num_scheduled_tokens.values()), spare_logits))
        if self.cache.layout.needs_checkpoints:
            for sequence, count in plan.num_scheduled_tokens.items():
                self._plan_checkpoints(sequence, count)

    def update(self, sequence: ScheduledSequence, fed: list[int], result: StepResult) -> None:
        """Takes a step's result. `fed` is what the backend was given, drafts included. A finished sequence leaves."""
        sequence.tokens.output[result.num_kept :] = result.new_tokens
        sequence.wanted_from = result.wanted_from
        sequence.num_settled = result.num_settled
        start = sequence.num_computed
        sequence.num_computed += common_length(fed, sequence.tokens.slice(start, start + len(fed)))
        self.cache.commit(sequence.table, start, sequence.num_valid)
        if result.finished:
            self._stop(sequence, CheckpointReason.STEP)
        elif sequence.wanted_from < sequence.num_computed or sequence.num_computed < sequence.table.base:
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

    def _stop(self, sequence: ScheduledSequence, reason: CheckpointReason = CheckpointReason.PAUSED) -> None:
        self.running.remove(sequence)
        self.cache.release(sequence.table, sequence.num_valid, reason)
        sequence.reset()

    def _make_room(self, plan: StepPlan) -> None:
        """Gives each running sequence pages for its new tokens, at the expense of the worst-ranked."""
        self.running.sort(key=lambda sequence: sequence.rank)
        for sequence in list(self.running):
            length = len(sequence.tokens)
            least_end = sequence.block_at(sequence.num_computed).stop
            while sequence.is_running and not self.cache.grow(sequence.table, length, least_end):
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
        if sequence.awaited is not None:
            table, position = sequence.awaited
            if table.base < position and any(other.table is table for other in self.running):
                return True
            sequence.awaited = None
        needs_checkpoints = self.cache.layout.needs_checkpoints
        for other in self.running:
            available = other.table.last_checkpoint if needs_checkpoints else other.num_computed
            end = max(available + _WORTH_WAITING_FOR, other.num_computed + 1)
            in_reach = end <= min(len(other.tokens), sequence.wanted_from)
            if in_reach and other.scope == sequence.scope and sequence.tokens.begins_like(other.tokens, end):
                if needs_checkpoints:
                    shared = min(sequence.tokens.common_length(other.tokens), sequence.wanted_from)
                    sequence.awaited = (other.table, other.want_checkpoint_near(shared))
                return True
        return False

    def _start(self, sequence: ScheduledSequence, plan: StepPlan) -> bool:
        allocation = self.cache.allocate(sequence.scope, sequence.tokens, sequence.wanted_from)
        if allocation is None:
            return False
        sequence.table = allocation.table
        sequence.num_computed = allocation.num_cached
        sequence.num_cached = allocation.num_cached
        if allocation.num_matched >= allocation.num_cached + _WORTH_WAITING_FOR:
            sequence.want_checkpoint_near(allocation.num_matched)  # where two prompts part, a third is likely to
        plan.copies += allocation.copies
        self.running.append(sequence)
        return True

    def _assign_tokens(self, plan: StepPlan, token_budget: int) -> None:
        """Every decoding sequence gets its row. Short prompts go next, but the best-ranked one keeps a quarter."""
        counts = plan.num_scheduled_tokens
        prefilling = []
        for sequence in self.running:
            if sequence.num_ready == 0:
                continue
            if sequence.num_uncomputed == 1:
                counts[sequence] = 1
            else:
                prefilling.append(sequence)
        if not prefilling:
            return
        eldest = min(prefilling, key=lambda sequence: sequence.rank)
        counts[eldest] = min(eldest.num_ready, max(token_budget // 4, 1))
        left = token_budget - sum(counts.values())
        for sequence in sorted(prefilling, key=lambda sequence: (sequence.priority, sequence.num_uncomputed)):
            has = counts.get(sequence, 0)
            more = min(sequence.num_ready - has, left)
            if more > 0:
                counts[sequence] = has + more
                left -= more

    def _fit_windows(self, plan: StepPlan) -> None:
        """Window pages are taken step by step. If they run out, a chunk gets shorter, down to one row."""
        if not self.cache.layout.window:
            return
        counts = plan.num_scheduled_tokens
        for sequence, count in counts.items():
            counts[sequence] = self._reserve(sequence, min(count, _MOST_WINDOW_ROWS))

    def _assign_drafts(self, plan: StepPlan, token_budget: int) -> None:
        """Drafts get what is left of the budget and of the pages."""
        counts = plan.num_scheduled_tokens
        left = token_budget - sum(counts.values())
        for sequence, count in counts.items():
            more = self._within_rollback(sequence, min(len(sequence.draft_tokens), left))
            if more > 0 and count == sequence.num_uncomputed:
                counts[sequence] = self._reserve(sequence, count + more)
                left -= counts[sequence] - count

    def _keep_blocks_whole(self, plan: StepPlan) -> None:
        """The rows of an image that sees all of itself cannot be cut into chunks.

        A chunk that would end in one stops before it. If it begins there, it goes to the end, whatever the budget;
        but only one does in a step, the best-ranked.
        """
        counts = plan.num_scheduled_tokens
        may_overrun = True
        for sequence in sorted((each for each in counts if each.images), key=lambda each: each.rank):
            start = sequence.num_computed
            block = sequence.block_at(start + counts[sequence] - 1)
            if block.stop == start + counts[sequence]:
                continue
            if block.start > start:
                counts[sequence] = block.start - start
            elif may_overrun and self._reserve(sequence, block.stop - start) == block.stop - start:
                counts[sequence] = block.stop - start
                may_overrun = False
            else:
                del counts[sequence]

    def _assign_draft_room(self, plan: StepPlan, spare_rows: int) -> None:
        """In equal shares, since each further draft of a sequence is less likely to be right."""
        counts = plan.num_scheduled_tokens
        drawing = [sequence for sequence, count in counts.items() if count >= sequence.num_uncomputed]
        for sequence in drawing:
            known = sequence.num_uncomputed
            most = min(self.lookahead, counts[sequence] - known + max(spare_rows, 0) // len(drawing))
            room = max(min(self._within_rollback(sequence, most), sequence.max_length - len(sequence.tokens) - 1), 0)
            plan.draft_room[sequence] = self._reserve(sequence, known + room) - known

    def _within_rollback(self, sequence: ScheduledSequence, num_drafts: int) -> int:
        layout = self.cache.layout
        if not layout.needs_checkpoints:
            return num_drafts
        return min(num_drafts, layout.max_rollback - (len(sequence.tokens) - sequence.num_settled))

    def _reserve(self, sequence: ScheduledSequence, count: int) -> int:
        """Returns how many of so many rows it has found pages for."""
        end = sequence.num_computed + count
        self.cache.grow(sequence.table, end, end)
        return min(end, self.cache.capacity(sequence.table)) - sequence.num_computed

    def _plan_checkpoints(self, sequence: ScheduledSequence, count: int) -> None:
        """Rows that may yet be taken back, such as drafts, stay out of the state until a later step."""
        layout = self.cache.layout
        base = sequence.table.base
        end = sequence.num_computed + count
        next_base = max(base, min(sequence.num_settled, end), end - layout.max_rollback)
        interval = layout.checkpoint_interval
        wanted = {position: reason for position, reason in sequence.checkpoints.items() if base < position <= next_base}
        wanted |= dict.fromkeys(
            range(base - base % interval + interval, next_base + 1, interval), CheckpointReason.SHARED
        )
        if base <= sequence.num_settled < next_base:  # it may have to go back further than the state can
            wanted.setdefault(sequence.num_settled, CheckpointReason.STEP)
        self.cache.begin_step(sequence.table, next_base, wanted)

    def _limit_logits(self, plan: StepPlan) -> int:
        """Returns how many more rows of logits the step could have."""
        counts = plan.num_scheduled_tokens
        left = _MOST_EXTRA_LOGITS
        for sequence in counts:
            through_first = sequence.wanted_from + 1 - sequence.num_computed
            if counts[sequence] > through_first:
                extra = min(counts[sequence] - through_first, left)
                counts[sequence] = through_first + extra
                left -= extra
        return left


def _victim(
    newcomer: ScheduledSequence, candidates: list[ScheduledSequence], load: Counter[Hashable]
) -> ScheduledSequence | None:
    """A sequence that has less right to run: by priority, or because its owner has more than a fair share."""
    worst = max(candidates, key=lambda other: (other.priority, load[other.owner], other.arrival), default=None)
    if worst is None or (worst.priority, load[worst.owner]) <= (newcomer.priority, load[newcomer.owner] + 1):
        return None
    return worst
