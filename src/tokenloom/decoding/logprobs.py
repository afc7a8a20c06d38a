"""Log-probabilities of a token and of its best alternatives."""

from collections.abc import Sequence

import numpy as np

from tokenloom.decoding.logits import Candidates
from tokenloom.events import Candidate, Token

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def score(token: Token, candidates: Candidates, place: int, alternatives: int, data: Sequence[bytes]) -> None:
    """Fills in the logprobs of `token`, which is at `place` among the candidates."""
    total = candidates.log_sum_exp()
    token.logprob = max(_LOWEST, min(float(candidates.logits[place]) - total, 0.0))
    if alternatives:
        best = candidates.top_k(alternatives)
        ids = best if candidates.ids is None else candidates.ids[best]
        logprobs = (candidates.logits[best].astype(np.float64) - total).clip(_LOWEST, 0.0)
        token.top = tuple(
            Candidate(other, data[other], logprob)
            for other, logprob in zip(ids.tolist(), logprobs.tolist(), strict=True)
        )
