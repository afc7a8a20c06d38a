"""Log-probabilities of a token and of its best alternatives."""

import math
from collections.abc import Sequence

from tokenloom.decoding.logits import KERNELS
from tokenloom.decoding.sampler import Candidates
from tokenloom.events import Candidate, Token

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


def score(token: Token, candidates: Candidates, place: int, alternatives: int, data: Sequence[bytes]) -> None:
    """Fills in the logprobs of `token`, which is at `place` among the candidates."""
    logits = candidates.logits
    highest = KERNELS.highest(logits)
    total = highest + math.log(KERNELS.exp_sum(logits, highest))
    token.logprob = max(_LOWEST, min(float(logits[place]) - total, 0.0))
    if alternatives:
        best = KERNELS.top_k(logits, alternatives)
        ids = best if candidates.ids is None else candidates.ids[best]
        token.top = tuple(
            Candidate(other, data[other], max(_LOWEST, min(logit - total, 0.0)))
            for other, logit in zip(ids.tolist(), logits[best].tolist(), strict=True)
        )
