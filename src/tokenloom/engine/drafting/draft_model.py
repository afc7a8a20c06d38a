"""A smaller model with the same vocabulary, as the source of drafts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.protocol import Backend, Span, StepOutput
from tokenloom.engine.cache_memory import CacheMemory
from tokenloom.engine.drafting.source import DraftRows
from tokenloom.engine.scheduler import Scheduler
from tokenloom.engine.sequence import ScheduledSequence, StepResult
from tokenloom.engine.spans import continued, span_of
from tokenloom.engine.token_list import TokenList


@dataclass(slots=True)
class _Shadow:
    """A served sequence, as the draft model has it."""

    sequence: ScheduledSequence
    num_known: int  # positions that its pages hold, or that the prefix cache is likely to
    is_scheduled: bool = False
    spans: list[Span] = field(default_factory=list)  # in this step


class DraftModel:
    """See `DraftSource`. It has a scheduler and a prefix cache of its own, so it too reads a conversation only once.

    All its passes for one step of the served model are one step to that scheduler, so wrong guesses are taken back
    just as wrong drafts are. Its memory gives way to that of any model that is served.
    """

    def __init__(self, backend: Backend, scheduler: Scheduler, account: MemoryAccount) -> None:
        self._backend = backend
        self._traits = backend.traits
        self._scheduler = scheduler
        self.account = account
        self._memory = CacheMemory(backend, scheduler, account, gives_way=True)
        self._shadows: dict[ScheduledSequence, _Shadow] = {}
        self._rooms: dict[ScheduledSequence, int] = {}  # rows that each may still add in this step

    def num_missing(self, sequence: ScheduledSequence) -> int | None:
        if len(sequence.tokens) + self._scheduler.lookahead > self._traits.context or self.account.is_wanted:
            return None
        return max(len(sequence.tokens) - self._shadow_of(sequence).num_known, 1)

    def begin(self, rooms: Mapping[ScheduledSequence, int], token_budget: int) -> DraftRows:
        for sequence in list(self._shadows):
            if sequence in rooms:
                self._bring_up_to_date(sequence)
            else:
                self._unschedule(self._shadows[sequence])
        plan = self._memory.schedule(token_budget + sum(rooms.values()))
        for kind, source, target in plan.copies:
            self._backend.copy_page(source, target, kind)
        spans = {}
        for sequence in rooms:
            own = self._shadows[sequence].sequence
            if count := plan.num_scheduled_tokens.get(own, 0):
                tokens = own.tokens.slice(own.num_computed, own.num_computed + count)
                spans[sequence] = span_of(own.table, tokens, own.num_computed, int(count == own.num_uncomputed))
                self._rooms[sequence] = plan.draft_room.get(own, 0)
        return self._forward(spans)

    def extend(self, guesses: Mapping[ScheduledSequence, list[int]]) -> DraftRows:
        spans = {}
        for sequence, tokens in guesses.items():
            self._rooms[sequence] -= len(tokens)
            if self._rooms[sequence] >= 0:
                spans[sequence] = continued(self._shadows[sequence].spans[-1], tokens)
        return self._forward(spans)

    def observe(self, spans: Mapping[ScheduledSequence, Span], output: StepOutput) -> None:
        pass  # it needs only the tokens

    def settle(self, running: Collection[ScheduledSequence]) -> None:
        self._rooms = {}
        is_wanted = self.account.is_wanted
        for sequence, shadow in list(self._shadows.items()):
            if shadow.spans:
                self._bring_up_to_date(sequence)
            if sequence not in running or is_wanted:
                self._unschedule(self._shadows.pop(sequence))
        if is_wanted or not running:  # the engine may be about to sleep
            self._memory.give_back(at_once=True)

    def close(self) -> None:
        self._shadows.clear()
        self._backend.close()
        self.account.close()

    def _forward(self, spans: Mapping[ScheduledSequence, Span]) -> DraftRows:
        for sequence, span in spans.items():
            self._shadows[sequence].spans.append(span)
        output = self._backend.forward([self._within_vocabulary(span) for span in spans.values()]) if spans else None
        wanted = [sequence for sequence, span in spans.items() if span.wanted]
        return DraftRows(wanted, output, sum(len(span.tokens) for span in spans.values()))

    def _within_vocabulary(self, span: Span) -> Span:
        """The served model may have a few tokens more, and images. Any stand-in will do for a mere guess."""
        return span._replace(tokens=[token if 0 <= token < self._traits.vocab_size else 0 for token in span.tokens])

    def _shadow_of(self, sequence: ScheduledSequence) -> _Shadow:
        if sequence not in self._shadows:
            tokens = TokenList(sequence.tokens.prompt, list(sequence.tokens.output))
            last = len(tokens) - 1
            own = ScheduledSequence(tokens, last, len(tokens), sequence.scope, checkpoints=dict(sequence.checkpoints))
            self._shadows[sequence] = _Shadow(own, self._scheduler.cache.num_reusable(own.scope, tokens, last))
        return self._shadows[sequence]

    def _bring_up_to_date(self, sequence: ScheduledSequence) -> None:
        """Gives the shadow the sequence's tokens, which ends its step if one is in progress, and schedules it."""
        shadow = self._shadows[sequence]
        output = sequence.tokens.output
        num_kept = len(shadow.sequence.tokens.output)
        if output[:num_kept] != shadow.sequence.tokens.output:  # a banned string was taken back
            self._unschedule(self._shadows.pop(sequence))
            shadow = self._shadow_of(sequence)
            num_kept = len(output)
        own = shadow.sequence
        if not shadow.is_scheduled:
            self._scheduler.add(own)
            shadow.is_scheduled = True
        last = len(sequence.tokens) - 1  # its logits are the next that are wanted, so it has to be fed again
        fed = [token for span in shadow.spans for token in span.tokens][: last - own.num_computed]
        self._scheduler.update(own, fed, StepResult(num_kept, output[num_kept:], last, last + 1, [], finished=False))
        shadow.spans = []
        if own.is_running:
            shadow.num_known = own.num_computed

    def _unschedule(self, shadow: _Shadow) -> None:
        if shadow.is_scheduled:
            self._scheduler.remove(shadow.sequence)
            shadow.is_scheduled = False
