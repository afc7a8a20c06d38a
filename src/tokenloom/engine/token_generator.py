"""Chooses the tokens of one answer."""

from functools import cached_property

import numpy as np

from tokenloom.backends.protocol import DeviceSampling
from tokenloom.decoding import logprobs
from tokenloom.decoding.guide import Constraints, Guide
from tokenloom.decoding.logits import Candidates, Ids, Logits, Mask
from tokenloom.decoding.lookahead import Lookahead
from tokenloom.decoding.ngram_proposer import NgramProposer
from tokenloom.decoding.processors import Processors
from tokenloom.decoding.sampler import NOT_FINITE, Sampler
from tokenloom.engine.params import EncodedPrompt
from tokenloom.errors import EngineError, RequestError
from tokenloom.events import Candidate, Token

_CHANCE_OF_USUAL_SPELLING = 0.85
# Banned strings can leave a search with no end, so an answer gets this many rewinds, and more for each token it keeps.
_REWINDS_AT_THE_START = 4096
_REWINDS_FOR_A_TOKEN = 64


class TokenGenerator:
    """Processors, grammar, sampler and drafts, for one choice. An *index* counts tokens from the answer's start.

    `tokens` always ends where a draw is needed, or where the answer is complete: what a constraint forces is added
    straight after the draw before it. What grows with the prompt is made on first use, so a waiting choice is small.
    """

    def __init__(self, prompt: EncodedPrompt, constraints: Constraints, sibling: int) -> None:
        params = prompt.params
        self.tokens: list[Token] = []
        self.replay_index: int | None = None  # after a rewind: the next token whose row the processors must see again
        self.num_accepted_drafts = 0
        self.expected_hits = 0.0  # among the drafts that it last proposed
        self._prompt = prompt
        self._params = params
        self._options = params.options
        self._vocabulary = params.tokenizer.vocabulary
        self._sampler = Sampler(params.options, params.rules, params.kernels, sibling, len(prompt.tokens))
        self._processors = params.make_processors(len(prompt.tokens))
        self._constraints = constraints
        self._guide = Guide(constraints, params.tokenizer, prompt.max_tokens)
        self._proposer: NgramProposer | None = None
        self._history_length = 0  # tokens of the answer that `_history_buffer` holds
        self._banned_at: dict[int, set[int]] = {}  # by index
        self._num_rewinds = 0
        # A rewind never goes behind the text that has been released. These are states from there or earlier, each
        # with its index, so that the work of a rewind does not grow with the answer.
        self._saved_guide: tuple[int, Guide] | None = None
        self._saved_processors: tuple[int, Processors] | None = None
        self._save_processors_at: int | None = None
        self._add_forced()
        if not self.is_complete:
            self._guide.mask()  # so that a grammar that cannot start is refused before any event

    @property
    def is_complete(self) -> bool:
        return self._guide.remaining_tokens == 0

    @property
    def remaining_tokens(self) -> int:
        return self._guide.remaining_tokens

    @property
    def num_thinking_tokens(self) -> int:
        return self._guide.thinking.tokens

    @property
    def prediction_counts(self) -> tuple[int, int]:
        """The drafts from the request's `prediction` that were accepted, and those that were not."""
        if self._proposer is None:
            return 0, 0
        return self._proposer.predicted_rightly, self._proposer.predicted - self._proposer.predicted_rightly

    def allowed(self) -> Mask | None:
        """The only tokens whose logits the next draw needs, or None for all."""
        if self._processors or self._reports_raw_logprobs:
            return None
        return self._guide.mask()

    def draw(self, row: Logits) -> None:
        """Takes the logits that follow `tokens`, and may overwrite them."""
        index = len(self.tokens)
        history = self._history(index)
        mask = self._guide.mask()
        if self._processors:
            logits = self._processed(history, row, mask)
        elif self._reports_raw_logprobs:
            logits = row.copy()
        else:
            logits = row
        candidates, place = self._sampler.draw(logits, history, mask, self._banned_at.get(index, ()))
        token_id = candidates.token_at(place)
        if self._guide.accept(token_id):  # it refuses one that leaves no room to close, and forces the way there
            token = self._add(token_id, forced=False)
            if self._options.logprobs is not None and not self._reports_raw_logprobs:
                logprobs.score(token, candidates, place, self._options.logprobs, self._vocabulary.data)
        if token_id not in self._params.rules.ends:
            self._add_forced()
        if self._reports_raw_logprobs and index < len(self.tokens):
            self.score(index, row)

    def score(self, index: int, row: Logits) -> None:
        """Gives a token the model's own logprobs, from the row that predicts it."""
        token = self.tokens[index]
        candidates = Candidates(self._params.kernels, row)
        logprobs.score(token, candidates, token.id, self._options.logprobs or 0, self._vocabulary.data)

    def device_sampling(self, index: int) -> DeviceSampling:
        """How a backend is to draw the token at this index, for a request that needs no logits."""
        rules = self._params.rules
        biases = rules.as_early_biases if index < self._options.min_tokens else rules.as_biases
        return DeviceSampling(*self._sampler.basic_settings(index), *biases)

    def take(self, token_id: int) -> None:
        """In place of `draw`, for what the backend has drawn."""
        if token_id < 0:
            raise EngineError(NOT_FINITE)
        self._guide.accept(token_id)
        self._add(token_id, forced=False)

    def propose(self, min_accept_prob: float) -> list[int]:
        """Drafts of what follows `tokens`, each with at least this chance of being accepted."""
        most = self._guide.remaining_tokens - 1
        if not self._params.speculation or most < 1:
            return []
        proposer = self._started_proposer()
        drafts = self._guide.possible(proposer.propose(min_accept_prob))
        self.expected_hits = proposer.expected_hits(len(drafts))
        if not drafts and min_accept_prob < _CHANCE_OF_USUAL_SPELLING:
            drafts = self._guide.likely()
            self.expected_hits = _CHANCE_OF_USUAL_SPELLING * len(drafts)
        return drafts[:most]

    def lookahead(self, most: int) -> Lookahead:
        """For a model's guesses at up to so many tokens after `tokens`. It is good until the next draw."""
        length = len(self._history(len(self.tokens)))
        return Lookahead(self._sampler, self._guide.copy(), self._params.rules, self._history_buffer, length, most)

    def note_drafts(self, drafts: list[int], are_from_model: bool) -> None:
        """Called as a step begins, with the drafts that it is going to check."""
        if self._params.speculation:
            self._started_proposer().submit(drafts, is_own=not are_from_model)

    def can_retract(self, index: int, token: Token) -> bool:
        """A forced token has no alternative, and nor has one that came again in spite of its ban."""
        return not token.forced and token.id not in self._banned_at.get(index, ())

    def earliest_replay(self, num_released: int) -> int:
        """The lowest index whose row a rewind could need again."""
        if not self._processors.have_state:
            return num_released
        return self._saved_processors[0] if self._saved_processors else 0

    def rewind(self, index: int, num_released: int) -> None:
        """Takes back the tokens from `index` on, and bans the one that stood there."""
        self._num_rewinds += 1
        if self._num_rewinds > _REWINDS_AT_THE_START + _REWINDS_FOR_A_TOKEN * num_released:
            raise RequestError("banned_strings rule out every way on that was tried", "banned_strings")
        self._banned_at = {at: bans for at, bans in self._banned_at.items() if num_released <= at <= index}
        self._banned_at.setdefault(index, set()).add(self.tokens[index].id)
        del self.tokens[index:]
        self._history_length = min(self._history_length, index)
        self._rewind_guide(num_released)
        if self._proposer is not None:
            self._proposer.rewind(len(self._prompt.tokens) + index)
        if self._processors.have_state:
            self._rewind_processors(num_released)

    def replay(self, row: Logits) -> None:
        """Takes the logits that predict the token at `replay_index`."""
        assert self.replay_index is not None, "it is called only while there is something to replay"
        if not self.tokens[self.replay_index].forced:
            self._processors.apply(self._history(self.replay_index), row)
        self._replay_from(self.replay_index + 1)

    def _rewind_guide(self, num_released: int) -> None:
        if self._saved_guide is None:
            guide = Guide(self._constraints, self._params.tokenizer, self._prompt.max_tokens)
            guide.take_forced()
            self._saved_guide = (0, guide)
        saved_at, guide = self._saved_guide
        _follow(guide, self.tokens[saved_at:num_released])
        self._saved_guide = (num_released, guide)
        self._guide = guide.copy()
        _follow(self._guide, self.tokens[num_released:])

    def _rewind_processors(self, num_released: int) -> None:
        """Their state depends on the logits that they have seen, so the model computes those rows again."""
        start = 0
        processors = None
        if self._saved_processors is not None:
            start, saved = self._saved_processors
            processors = saved.snapshot()
        if processors is None:
            start = 0
            processors = self._params.make_processors(len(self._prompt.tokens))
        self._processors = processors
        self._save_processors_at = num_released if num_released > start else None
        self._replay_from(start)

    def _replay_from(self, index: int) -> None:
        if index == self._save_processors_at and (snapshot := self._processors.snapshot()) is not None:
            self._saved_processors = (index, snapshot)
        self.replay_index = index if index < len(self.tokens) else None

    @property
    def _reports_raw_logprobs(self) -> bool:
        return self._options.logprobs is not None and self._options.logprobs_mode == "raw"

    @cached_property
    def _history_buffer(self) -> Ids:
        prompt = self._prompt
        buffer = np.empty(len(prompt.tokens) + prompt.max_tokens, np.int64)  # it takes memory only as it is written
        buffer[: len(prompt.tokens)] = prompt.tokens
        return buffer

    def _history(self, index: int) -> Ids:
        """The prompt, and the answer before this index."""
        start = len(self._prompt.tokens)
        for at in range(self._history_length, index):
            self._history_buffer[start + at] = self.tokens[at].id
        self._history_length = max(self._history_length, index)
        return self._history_buffer[: start + index]

    def _started_proposer(self) -> NgramProposer:
        if self._proposer is None:
            self._proposer = NgramProposer(self._prompt.tokens, self._params.prediction)
            for token in self.tokens:
                self._proposer.observe(token.id, drawn=not token.forced)
        return self._proposer

    def _processed(self, history: Ids, row: Logits, mask: Mask | None) -> Logits:
        logits = self._processors.apply(history, row)
        if mask is not None:
            self._params.kernels.apply_mask(logits, mask)
            if self._params.kernels.highest(logits) == -np.inf:  # they ban all that the grammar allows; it wins
                return row.copy()
        return logits

    def _add_forced(self) -> None:
        for token_id in self._guide.take_forced():
            token = self._add(token_id, forced=True)
            if self._options.logprobs_mode == "processed":  # it was certain
                token.logprob = 0.0
                token.top = (Candidate(token_id, token.data, 0.0),) if self._options.logprobs else ()

    def _add(self, token_id: int, forced: bool) -> Token:
        token = Token(token_id, self._vocabulary.data[token_id], None, forced=forced, hidden=self._is_hidden(token_id))
        self.tokens.append(token)
        if self._proposer is not None and self._proposer.observe(token_id, drawn=not forced):
            self.num_accepted_drafts += 1
        return token

    def _is_hidden(self, token_id: int) -> bool:
        rules = self._params.rules
        if token_id in rules.stops:
            return not self._options.include_stop_str_in_output
        if token_id in rules.ends:
            return True
        return self._options.skip_special_tokens and token_id in self._vocabulary.control


def _follow(guide: Guide, tokens: list[Token]) -> None:
    """Advances a guide over tokens that it has allowed before. It supplies the forced ones itself."""
    for token in tokens:
        if not token.forced:
            guide.accept(token.id)
            guide.take_forced()
