"""One answer in the making: it reads rows of logits, and gives tokens to its sequence and events to its reader."""

import time

import numpy as np

from tokenloom.backends.protocol import SamplingParams
from tokenloom.decoding import logprobs
from tokenloom.decoding.guide import Guide
from tokenloom.decoding.logits import KERNELS, Ids, Logits, Mask
from tokenloom.decoding.ngram_proposer import NgramProposer
from tokenloom.decoding.sampler import Candidates, Sampler
from tokenloom.engine.request import EncodedPrompt, Request
from tokenloom.engine.scheduler import ScheduledSequence
from tokenloom.engine.stats import Stats
from tokenloom.events import Candidate, FinishReason, Prompt, Token, Usage
from tokenloom.text.bans import BanGate
from tokenloom.text.parser import ReplyParser
from tokenloom.text.stops import Detokenizer
from tokenloom.text.transcript import Transcript

_CHANCE_OF_USUAL_SPELLING = 0.85


class Choice:
    """A token is first added to the sequence, then given its logprobs, and then passed on to become text.

    For a drawn token that all happens at once. A forced one that needs logprobs waits for its row.
    """

    def __init__(self, request: Request, prompt: EncodedPrompt, index: int, sibling: int, stats: Stats) -> None:
        options = request.options
        self.lora_id = request.lora_id
        self._stats = stats
        self.finished = False
        self.rewound = False  # the sequence's tokens have been cut back, so it has to be restarted
        self._queue_seconds: float | None = None
        self._created = time.monotonic()
        self._request, self._prompt, self._index, self._leads = request, prompt, index, sibling == 0
        self._start = len(prompt.tokens)
        self._history = np.empty(self._start + prompt.remaining_tokens, np.int64)
        self._history[: self._start] = prompt.tokens
        self._sampler = Sampler(options, request.rules, sibling, self._start)
        self._processors = request.make_processors(self._start)
        self._guide = Guide(request.constraints, request.tokenizer, prompt.remaining_tokens)
        self._proposer = NgramProposer(prompt.tokens, request.prediction) if request.speculation else None
        self._gate = BanGate(request.rules.banned_strings)
        self._bans: dict[int, set[int]] = {}  # by index in the answer
        self._answer: list[Token] = []
        self._passed = 0  # tokens of the answer that have gone to the gate
        self._replay_until = 0
        detokenizer = Detokenizer(request.rules.stop_strings, options.include_stop_str_in_output)
        self.transcript = Transcript(
            index, detokenizer, ReplyParser(index, request.layout), options.logprobs is not None
        )
        self.sequence = ScheduledSequence(
            list(prompt.tokens), self._start - 1, request.scope, request.owner, options.priority
        )
        self._announced = False
        self._add_forced()
        if self._guide.remaining_tokens:
            self._guide.mask()  # so that a grammar that cannot start is refused before any event
        if self._leads and self._unscored:
            self.sequence.wanted_from = 0

    @property
    def is_blocked(self) -> bool:
        return not self._leads and self._unscored

    @property
    def _unscored(self) -> bool:
        return self._request.prompt_alternatives is not None and len(self._prompt.scores) < self._start

    def allowed(self) -> Mask | None:
        """The only tokens whose logits the next row needs, or None for all."""
        options = self._request.options
        if self._processors or not self._announced or (options.logprobs is not None and options.logprobs_mode == "raw"):
            return None
        return self._guide.mask() if self.sequence.wanted_from == len(self.sequence.tokens) - 1 else None

    def propose(self, min_accept_prob: float) -> None:
        """Proposes tokens that each have at least this chance of being used."""
        draft_tokens: list[int] = []
        if self._proposer is not None and self._guide.remaining_tokens > 1:
            draft_tokens = self._guide.possible(self._proposer.propose(min_accept_prob))
            if not draft_tokens and min_accept_prob < _CHANCE_OF_USUAL_SPELLING:
                draft_tokens = self._guide.likely()
        self.sequence.draft_tokens = draft_tokens[: max(self._guide.remaining_tokens - 1, 0)]

    def note_step(self, draft_tokens: list[int]) -> None:
        """Called as a step begins, with the drafts that it is going to check."""
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._created
            self._stats.prompt_tokens += self._start * self._leads
            self._stats.cached_tokens += min(self.sequence.cached or 0, self._start) * self._leads
        self._stats.draft_tokens += len(draft_tokens)
        if self._proposer is not None:
            self._proposer.submit(draft_tokens)

    def read(self, row: Logits) -> None:
        """Takes the logits at the sequence's `wanted_from`, which predict the token after it."""
        position = self.sequence.wanted_from + 1
        index = position - self._start
        if index < 0:
            self._score_prompt(position, row)
        elif index < self._replay_until:
            if not self._answer[index].forced:
                self._processors.apply(self._history[:position], row)
        elif index < len(self._answer):
            self._score_forced(self._answer[index], row)
        elif self._guide.remaining_tokens:
            self._draw(index, row)
        self.sequence.wanted_from = position
        self.settle()

    def device_sampling_params(self, position: int) -> SamplingParams | None:
        """How a backend may draw from the row at this position by itself; None if the engine needs the logits."""
        options = self._request.options
        if not self._request.is_plain or not self._guide.remaining_tokens:
            return None
        top_k = min(options.top_k, self._request.rules.vocab_size)
        fraction = self._sampler.fraction(position + 1 - self._start)
        return SamplingParams(options.temperature, top_k, options.top_p, options.min_p, fraction)

    def take(self, token_id: int) -> None:
        """In place of `read`, after a plain draw."""
        self._guide.accept(token_id)
        self._add(token_id, forced=False)
        self.settle()

    def settle(self) -> None:
        """Passes on the tokens that are ready, and works out which row is needed next."""
        if self._unscored:
            return
        if not self._announced:
            self._announce()
        scored = self._request.options.logprobs is not None
        while self._passed < len(self._answer) and not self.finished and not self.rewound:
            token = self._answer[self._passed]
            if scored and token.logprob is None:
                break
            self._pass(token)
        prompt_is_cached = self._answer or self.sequence.wanted_from >= self._start
        if (
            not self.finished
            and not self._guide.remaining_tokens
            and self._passed == len(self._answer)
            and prompt_is_cached
        ):
            self._release(self._gate.flush())
            self._finish("length", None)
        if self.sequence.wanted_from >= self._start - 1 + self._replay_until or not self._replay_until:
            self.sequence.wanted_from = self._start - 1 + self._passed
            self._replay_until = 0

    def _announce(self) -> None:
        self._announced = True
        if self._request.options.echo or self._request.prompt_alternatives is not None:
            self.transcript.events.append(Prompt(self._index, self._prompt.text, tuple(self._prompt.scores)))

    def _score_prompt(self, position: int, row: Logits) -> None:
        token_id, data = self._prompt.tokens[position], self._request.tokenizer.vocabulary.data
        token = Token(token_id, data[token_id], None, offset=self._prompt.offsets[position])
        logprobs.score(token, Candidates(row), token_id, self._request.prompt_alternatives or 0, data)
        if self._request.options.prompt_logprobs is not None:
            token.rank = int(np.count_nonzero(row > row[token_id])) + 1
        self._prompt.scores.append(token)

    def _score_forced(self, token: Token, row: Logits) -> None:
        logprobs.score(
            token,
            Candidates(row),
            token.id,
            self._request.options.logprobs or 0,
            self._request.tokenizer.vocabulary.data,
        )

    def _draw(self, index: int, row: Logits) -> None:
        options, history, mask = self._request.options, self._history[: self._start + index], self._guide.mask()
        keeps_raw = options.logprobs is not None and options.logprobs_mode == "raw"
        logits = self._processed(history, row, mask) if self._processors else row.copy() if keeps_raw else row
        candidates, place = self._sampler.draw(logits, history, mask, self._bans.get(index, ()))
        token_id = candidates.token_at(place)
        if self._guide.accept(token_id):
            token = self._add(token_id, forced=False)
            if options.logprobs is not None:
                source = (Candidates(row), token_id) if keeps_raw else (candidates, place)
                logprobs.score(token, *source, options.logprobs, self._request.tokenizer.vocabulary.data)
        if token_id not in self._request.rules.ends:
            self._add_forced()
        if keeps_raw and index < len(self._answer) and self._answer[index].forced:
            self._score_forced(self._answer[index], row)  # the drawn token left no room to close

    def _processed(self, history: Ids, row: Logits, mask: Mask | None) -> Logits:
        logits = self._processors.apply(history, row)
        if mask is not None:
            KERNELS.apply_mask(logits, mask)
            if KERNELS.highest(logits) == -np.inf:  # the processors ban all that the grammar allows; it wins
                return row.copy()
        return logits

    def _add_forced(self) -> None:
        for token_id in self._guide.take_forced():
            token = self._add(token_id, forced=True)
            if self._request.options.logprobs_mode == "processed":
                token.logprob = 0.0
                token.top = (Candidate(token_id, token.data, 0.0),) if self._request.options.logprobs else ()

    def _add(self, token_id: int, forced: bool) -> Token:
        request, vocabulary = self._request, self._request.tokenizer.vocabulary
        hidden = token_id in request.rules.ends or (
            request.options.skip_special_tokens and token_id in vocabulary.control
        )
        if token_id in request.rules.stops:
            hidden = not request.options.include_stop_str_in_output
        token = Token(token_id, vocabulary.data[token_id], None, forced=forced, hidden=hidden)
        self._history[len(self.sequence.tokens)] = token_id
        self.sequence.tokens.append(token_id)
        self._answer.append(token)
        if self._proposer is not None and self._proposer.observe(token_id, drawn=not forced):
            self._stats.accepted_tokens += 1
        return token

    def _pass(self, token: Token) -> None:
        self._passed += 1
        released = self._gate.push(
            token, lambda index, held: not held.forced and held.id not in self._bans.get(index, ())
        )
        if isinstance(released, int):
            self._rewind(released)
            return
        is_last = token.id in self._request.rules.ends or token.id in self._request.rules.stops
        self._release(released + self._gate.flush() if is_last else released)
        if is_last:
            self._finish("stop", None if token.id in self._request.rules.ends else token.id)

    def _release(self, tokens: list[Token]) -> None:
        for token in tokens:
            if not self.finished:
                self._stats.generated_tokens += 1
                self._stats.forced_tokens += token.forced
                self.transcript.push(token, may_stop=self.transcript.count >= self._request.options.min_tokens)
                if self.transcript.stop is not None:
                    self._finish("stop", self.transcript.stop)

    def _rewind(self, index: int) -> None:
        """Takes back the answer from `index` on, and bans the token that stood there."""
        request, prompt, kept = self._request, self._prompt, self._answer[:index]
        self._bans = {at: bans for at, bans in self._bans.items() if at <= index}
        self._bans.setdefault(index, set()).add(self._answer[index].id)
        self._answer, self._passed, self.rewound = kept, index, True
        del self.sequence.tokens[self._start + index :]
        self._guide = Guide(request.constraints, request.tokenizer, prompt.remaining_tokens)
        self._guide.take_forced()
        for token in kept:
            if not token.forced:
                self._guide.accept(token.id)
                self._guide.take_forced()
        if self._proposer is not None:
            self._proposer.rewind(self._start + index)
        if self._processors:  # they may keep state, so new ones see the kept tokens' rows again
            self._processors = request.make_processors(self._start)
            self._replay_until, self.sequence.wanted_from = index, self._start - 1

    def _finish(self, reason: FinishReason, stop: str | int | None) -> None:
        if self.finished:
            return
        self.finished, proposer = True, self._proposer
        usage = Usage(
            prompt_tokens=self._start,
            cached_tokens=min(self.sequence.cached or 0, self._start),
            completion_tokens=self.transcript.count,
            reasoning_tokens=min(self._guide.thought.tokens, self.transcript.count),
            accepted_prediction_tokens=proposer.predicted_rightly if proposer else 0,
            rejected_prediction_tokens=proposer.predicted - proposer.predicted_rightly if proposer else 0,
            queue_seconds=self._queue_seconds or 0.0,
        )
        self.transcript.finish(reason, usage, stop)
