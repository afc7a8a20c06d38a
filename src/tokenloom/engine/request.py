"""A request inside the engine."""

import enum
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from tokenloom import cancellation
from tokenloom.engine.choice import Choice
from tokenloom.engine.params import EncodedPrompt
from tokenloom.engine.prompt_scorer import PromptScorer
from tokenloom.engine.sequence import ScheduledSequence
from tokenloom.engine.stream import EventStream

# Text that a grammar forces from the start needs no step, so the step's budget does not bound the work on it.
_FORCED_TOKENS_AT_ONCE = 1024

Guard = Callable[[], AbstractContextManager[None]]


class RequestStatus(enum.Enum):
    """Only `Engine._set_status` changes it, and only as `NEXT_STATUSES` allows."""

    SUBMITTED = enum.auto()  # the engine's thread has yet to see it
    ACTIVE = enum.auto()  # its open choices are with the scheduler, running or waiting
    PAUSED = enum.auto()  # its reader is far behind, so it holds no slot and no pages
    FINISHED = enum.auto()
    ABORTED = enum.auto()  # its reader has gone
    FAILED = enum.auto()


_ENDS = {RequestStatus.FINISHED, RequestStatus.ABORTED, RequestStatus.FAILED}
NEXT_STATUSES = {
    RequestStatus.SUBMITTED: {RequestStatus.ACTIVE, RequestStatus.ABORTED, RequestStatus.FAILED},
    RequestStatus.ACTIVE: {RequestStatus.PAUSED, *_ENDS},
    RequestStatus.PAUSED: {RequestStatus.ACTIVE, RequestStatus.ABORTED, RequestStatus.FAILED},
}


class Request:
    """The `n` choices of each of some prompts, numbered in that order. Once submitted, it is the engine's.

    No more than `max_open` of them exist at a time, so its memory and the work of a step do not grow with their
    number. The first ones are made here, on the caller's thread, so that what is wrong with them is refused at once.
    Each of those is made inside `guard`.
    """

    def __init__(self, prompts: Sequence[EncodedPrompt], max_open: int, guard: Guard = nullcontext) -> None:
        self.status = RequestStatus.SUBMITTED
        self.stream = EventStream()
        # Whether the stream gets a `Progress` after each step of a prompt, and after the later steps too.
        self.reports_prompts = False
        self.reports_every_step = False
        self.sequences: dict[Choice, ScheduledSequence] = {}  # of the choices that have started and not finished
        self._prompts = list(prompts)
        self._n = prompts[0].params.options.n
        self.num_unfinished = len(prompts) * self._n
        self._max_open = max_open
        self._num_made = 0
        self._scorer = PromptScorer(prompts[0])
        self._arrived = time.monotonic()
        self._unstarted: list[Choice] = []
        self._make_choices(guard)

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDS

    @property
    def can_open_more(self) -> bool:
        prompt_index, sibling = divmod(self._num_made, self._n)
        if prompt_index >= len(self._prompts) or len(self.sequences) + len(self._unstarted) >= self._max_open:
            return False
        return sibling == 0 or self._scorer.is_done  # a prompt is scored once, by its first choice

    def open_choices(self) -> list[Choice]:
        """The choices that are to start now. The caller puts each one's sequence in `sequences`."""
        self._make_choices()
        choices = self._unstarted
        self._unstarted = []
        return choices

    def clear(self) -> None:
        """Lets go of all that is large, whoever may still refer to the request."""
        self.sequences.clear()
        self._unstarted.clear()
        self._prompts.clear()
        del self._scorer

    def _make_choices(self, guard: Guard = nullcontext) -> None:
        num_forced = sum(len(choice.generator.tokens) for choice in self._unstarted)
        while self.can_open_more and num_forced < _FORCED_TOKENS_AT_ONCE:
            cancellation.check()
            prompt_index, sibling = divmod(self._num_made, self._n)
            prompt = self._prompts[prompt_index]
            if sibling == 0:
                self._scorer = PromptScorer(prompt)
            with guard():
                self._unstarted.append(Choice(prompt, self._scorer, self._num_made, self._arrived))
            self._num_made += 1
            num_forced += len(self._unstarted[-1].generator.tokens)
