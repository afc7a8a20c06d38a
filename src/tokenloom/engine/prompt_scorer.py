"""The logprobs of a prompt's own tokens."""

from functools import cached_property

import numpy as np

from tokenloom.decoding import logprobs
from tokenloom.decoding.logits import Candidates, Logits
from tokenloom.engine.params import EncodedPrompt
from tokenloom.events import Token


class PromptScorer:
    """A prompt's first choice feeds it rows, and the others reuse the result. If no scores are wanted, it is done."""

    def __init__(self, prompt: EncodedPrompt) -> None:
        self._prompt = prompt
        self._offsets = prompt.offsets or []
        self._data = prompt.params.tokenizer.vocabulary.data
        self._scored: list[Token] = []
        if prompt.offsets is not None:
            self._scored.append(self._next_token())  # nothing predicts the first, so it has no logprob

    @property
    def is_done(self) -> bool:
        return len(self._scored) == len(self._offsets)

    @property
    def wanted_position(self) -> int:
        return len(self._scored) - 1

    @cached_property
    def tokens(self) -> tuple[Token, ...]:
        """Read it only once it is done."""
        return tuple(self._scored)

    def read(self, row: Logits) -> None:
        """Takes the logits at `wanted_position`."""
        params = self._prompt.params
        token = self._next_token()
        alternatives = params.options.prompt_alternatives or 0
        logprobs.score(token, Candidates(params.kernels, row), token.id, alternatives, self._data)
        if params.options.prompt_logprobs is not None:
            token.rank = int(np.count_nonzero(row > row[token.id])) + 1
        self._scored.append(token)

    def _next_token(self) -> Token:
        position = len(self._scored)
        token_id = self._prompt.tokens[position]
        return Token(token_id, self._data[token_id], None, offset=self._offsets[position])
