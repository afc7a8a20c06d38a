"""Log-probabilities of a token and of its best alternatives."""

import math
from collections.abc import Sequence

from tokenloom.decoding.rows import KERNELS
from tokenloom.decoding.sampler import Pool
from tokenloom.events import Candidate, Token

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def score(token: Token, pool: Pool, place: int, alternatives: int, data: Sequence[bytes]) -> None:
    """Fills in the logprobs of `token`, which is at `place` in the pool."""
    logits = pool.logits
    highest = KERNELS.highest(logits)
    total = highest + math.log(KERNELS.exp_sum(logits, highest))
    token.logprob = max(_LOWEST, min(float(logits[place]) - total, 0.0))
    if alternatives:
        best = KERNELS.top_k(logits, alternatives)
        ids = best if pool.ids is None else pool.ids[best]
        token.top = tuple(
            Candidate(other, data[other], max(_LOWEST, min(logit - total, 0.0)))
            for other, logit in zip(ids.tolist(), logits[best].tolist(), strict=True)
        )
