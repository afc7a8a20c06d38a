"""One answer in the making."""

import enum
import time
from itertools import takewhile

from tokenloom.decoding.logits import Logits, Mask
from tokenloom.engine.output_processor import OutputProcessor
from tokenloom.engine.params import EncodedPrompt
from tokenloom.engine.prompt_scorer import PromptScorer
from tokenloom.engine.sequence import ScheduledSequence, StepResult
from tokenloom.engine.stats import Stats
from tokenloom.engine.token_generator import TokenGenerator
from tokenloom.engine.token_list import TokenList
from tokenloom.events import Event, Progress, Prompt, Usage

_UNSETTLED_ENDING = 3  # tokens, at most


class Phase(enum.Enum):
    """What a choice needs its next row of logits for."""

    SCORING_PROMPT = enum.auto()
    REPLAYING = enum.auto()  # processors catch up after a banned string
    SCORING_FORCED = enum.auto()  # a forced token waits for its logprobs
    DRAWING = enum.auto()
    FILLING_CACHE = enum.auto()  # no token is wanted, but the prompt is to be in the cache afterwards
    FINISHED = enum.auto()


class Choice:
    """Hands each row of logits to the part that needs it, and tokens from the generator to the output.

    It may be made on any thread. From `start` on, only the engine's thread uses it. It never writes its sequence: the
    scheduler does, from `step_result`.
    """

    def __init__(self, prompt: EncodedPrompt, scorer: PromptScorer, index: int, arrived: float) -> None:
        params = prompt.params
        sibling = index % params.options.n
        self.params = params
        self.generator = TokenGenerator(prompt, params.constraints[index % len(params.constraints)], sibling)
        self.prompt_length = len(prompt.tokens)
        self._prompt = prompt
        self._scorer = scorer
        self._output = OutputProcessor(index, params)
        self._index = index
        self._counts_prompt = sibling == 0
        self._arrived = arrived
        self._started: float | None = None  # when its first step began
        self._prompt_ended: float | None = None
        self._num_prompt_reported = 0
        self._num_cached = 0
        self._is_announced = False
        self._is_prompt_computed = False
        self._num_reported = 0  # tokens of the answer that the scheduler has, and that still stand
        self._counted = (0, 0, 0)  # what `take_events` has added to the statistics so far

    @property
    def phase(self) -> Phase:
        if self._output.finish_reason is not None:
            return Phase.FINISHED
        if not self._scorer.is_done:
            return Phase.SCORING_PROMPT
        if self.generator.replay_index is not None:
            return Phase.REPLAYING
        if self._output.num_pushed < len(self.generator.tokens):
            return Phase.SCORING_FORCED
        return Phase.FILLING_CACHE if self.generator.is_complete else Phase.DRAWING

    @property
    def wanted_position(self) -> int:
        """The position whose logits it needs next. They predict the token after it."""
        if not self._scorer.is_done:
            return self._scorer.wanted_position
        if self.generator.replay_index is not None:
            return self.prompt_length - 1 + self.generator.replay_index
        return self.prompt_length - 1 + self._output.num_pushed

    def start(self, min_accept_prob: float) -> ScheduledSequence | None:
        """Its sequence, for the scheduler. None if it has finished without the model, since all of it was forced."""
        self._settle()
        if self.phase is Phase.FINISHED:
            return None
        params = self.params
        tokens = TokenList(self._prompt.keyed_tokens, [token.id for token in self.generator.tokens])
        self._num_reported = len(tokens.output)
        # Drafting takes memory in proportion to the prompt, so the others wait with it until they run.
        drafts = self.generator.propose(min_accept_prob) if self._counts_prompt else []
        return ScheduledSequence(
            tokens,
            self.wanted_position,
            self._num_settled(),
            params.scope,
            params.owner,
            params.options.priority,
            drafts,
            dict(self._prompt.checkpoints),
            self.prompt_length + self._prompt.max_tokens,
            self._prompt.images,
        )

    def begin_step(self, num_cached: int, drafts: list[int], are_from_model: bool, stats: Stats) -> None:
        if self._started is None:
            self._started = time.monotonic()
            self._num_cached = min(num_cached, self.prompt_length)
            if self._counts_prompt:
                stats.prompt_tokens += self.prompt_length
                stats.cached_tokens += self._num_cached
        stats.draft_tokens += len(drafts)
        self.generator.note_drafts(drafts, are_from_model)

    def has_token(self, position: int, token_id: int) -> bool:
        """Whether the answer has this token at this position of the sequence."""
        index = position - self.prompt_length
        return index < len(self.generator.tokens) and self.generator.tokens[index].id == token_id

    def allowed(self) -> Mask | None:
        """The only tokens whose logits its next row needs, or None for all."""
        return self.generator.allowed() if self.phase is Phase.DRAWING else None

    def read(self, row: Logits) -> None:
        """Takes the logits at `wanted_position`, and may overwrite them."""
        self._note_end_of_prompt()
        match self.phase:
            case Phase.DRAWING:
                self.generator.draw(row)
            case Phase.SCORING_PROMPT:
                self._scorer.read(row)
            case Phase.SCORING_FORCED:
                self.generator.score(self._output.num_pushed, row)
            case Phase.REPLAYING:
                self.generator.replay(row)
            case Phase.FILLING_CACHE:
                self._is_prompt_computed = True
        self._settle()

    def take(self, token_id: int) -> None:
        """In place of `read`, for a token that the backend has drawn."""
        self._note_end_of_prompt()
        self.generator.take(token_id)
        self._settle()

    def step_result(self, min_accept_prob: float) -> StepResult:
        """What has changed since the last call, and drafts that each have at least this chance."""
        num_kept = self._num_reported
        new_tokens = [token.id for token in self.generator.tokens[num_kept:]]
        self._num_reported += len(new_tokens)
        finished = self.phase is Phase.FINISHED
        drafts = [] if finished else self.generator.propose(min_accept_prob)
        return StepResult(num_kept, new_tokens, self.wanted_position, self._num_settled(), drafts, finished)

    def take_events(self, stats: Stats) -> list[Event]:
        """The events since the last call, whose tokens it adds to the statistics."""
        generated, forced, accepted = self._counted
        self._counted = (self._output.num_tokens, self._output.num_forced, self.generator.num_accepted_drafts)
        stats.generated_tokens += self._output.num_tokens - generated
        stats.forced_tokens += self._output.num_forced - forced
        stats.accepted_tokens += self.generator.num_accepted_drafts - accepted
        events = self._output.events
        self._output.events = []
        return events

    def progress(self, num_computed: int, after_prompt_too: bool) -> Progress | None:
        """After a step that has computed so many positions. Reading a prompt again, once preempted, is no progress."""
        num_done = min(num_computed, self.prompt_length)
        if self._counts_prompt and num_done > self._num_prompt_reported:
            self._num_prompt_reported = num_done
            return Progress(self._index, self._usage(), num_done)
        return Progress(self._index, self._usage(), None) if after_prompt_too else None

    def _note_end_of_prompt(self) -> None:
        if self._prompt_ended is None and self._scorer.is_done:
            self._prompt_ended = time.monotonic()

    def _num_settled(self) -> int:
        """Positions that neither a banned string nor the next turn's prompt is going to take back."""
        tokens = self.generator.tokens
        if self._output.can_rewind:
            return self.prompt_length - 1 + self.generator.earliest_replay(self._output.num_released)
        # Should the answer end here, a stop string is cut from it, and templates trim its last spaces.
        ending = tokens[-_UNSETTLED_ENDING:]
        if not self.params.options.stop:
            ending = list(takewhile(lambda token: token.hidden or token.data[-1:].isspace(), reversed(ending)))
        return self.prompt_length + len(tokens) - len(ending)

    def _settle(self) -> None:
        """Does all that needs no further row."""
        if not self._scorer.is_done:
            return
        if not self._is_announced:
            self._announce()
        self._push_ready_tokens()
        has_nothing_left = self.phase is Phase.FILLING_CACHE
        if has_nothing_left and (self.generator.tokens or self._is_prompt_computed):
            self._output.end("length")
        if self._output.finish_reason is not None:
            self._output.finish(self._usage())

    def _announce(self) -> None:
        self._is_announced = True
        if self.params.options.echo or self._scorer.tokens:
            self._output.events.append(Prompt(self._index, self._prompt.text, self._scorer.tokens))

    def _push_ready_tokens(self) -> None:
        output = self._output
        tokens = self.generator.tokens
        while output.num_pushed < len(tokens) and output.finish_reason is None:
            token = tokens[output.num_pushed]
            if self.params.options.logprobs is not None and token.logprob is None:
                return
            rewind_to = output.push(token, self.generator.can_retract)
            if rewind_to is not None:
                self.generator.rewind(rewind_to, output.num_released)
                self._num_reported = min(self._num_reported, rewind_to)

    def _usage(self) -> Usage:
        accepted, rejected = self.generator.prediction_counts
        now = time.monotonic()
        started = self._started or now
        prompt_ended = self._prompt_ended or now
        return Usage(
            prompt_tokens=self.prompt_length,
            cached_tokens=self._num_cached,
            completion_tokens=self._output.num_tokens,
            reasoning_tokens=min(self.generator.num_thinking_tokens, self._output.num_tokens),
            accepted_prediction_tokens=accepted,
            rejected_prediction_tokens=rejected,
            queue_seconds=started - self._arrived,
            prompt_seconds=prompt_ended - started,
            decode_seconds=now - prompt_ended,
        )
