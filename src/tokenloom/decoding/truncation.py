"""Ways to narrow the candidates. Each gives the places of those to keep: never none."""

import math

import numpy as np

from tokenloom import _kernels
from tokenloom.decoding.logits import Candidates, Ids

_MIROSTAT_SAMPLE = 100


def top_n_sigma(candidates: Candidates, n: float) -> Ids:
    return _within(candidates, n * float(candidates.logits[candidates.logits > -np.inf].std(dtype=np.float64)))


def min_p(candidates: Candidates, p: float) -> Ids:
    return _within(candidates, -_kernels.logarithm(p))


def top_a(candidates: Candidates, a: float) -> Ids:
    highest_probability = 1 / candidates.exp_sum()
    return _within(candidates, max(-_kernels.logarithm(a) - _kernels.logarithm(highest_probability), 0))


def top_p(candidates: Candidates, p: float) -> Ids:
    return candidates.kernels.top_p(candidates.logits, p)


def typical(candidates: Candidates, p: float) -> Ids:
    probabilities = candidates.softmax()
    possible = np.flatnonzero(probabilities)
    probabilities = probabilities[possible]
    surprise = candidates.surprise(possible)
    distance = np.abs(surprise - np.float32((surprise * probabilities).sum(dtype=np.float64)))
    return possible[_kernels.top_mass(-distance, probabilities, p)]


def tail_free(candidates: Candidates, z: float) -> Ids:
    probabilities = candidates.softmax()
    bends = np.cumsum(np.abs(np.diff(np.sort(probabilities[probabilities > 0])[::-1].astype(np.float64), 2)))
    if len(bends) == 0 or bends[-1] == 0:
        return np.flatnonzero(probabilities)
    return candidates.top_k(max(int(np.searchsorted(bends, z * bends[-1], side="right")), 1))


def exclude_top_choices(candidates: Candidates, threshold: float) -> Ids:
    probabilities = candidates.softmax()
    keep = probabilities > 0
    top = np.flatnonzero(keep & (probabilities >= threshold))
    if len(top) > 1:
        keep[top] = False
        keep[top[np.argmin(probabilities[top])]] = True
    return np.flatnonzero(keep)


def mirostat_1(candidates: Candidates, most_surprise: float, vocab_size: int) -> Ids:
    """Fits a Zipf law to the likeliest tokens, and keeps as many as give that law this surprise."""
    best = candidates.logits[candidates.top_k(_MIROSTAT_SAMPLE)].astype(np.float64)
    steps = np.diff(np.log(np.arange(1, len(best) + 1)))
    exponent = float((steps * -np.diff(best)).sum() / (steps * steps).sum()) if len(best) > 1 else 0.0
    if exponent <= 0:
        return candidates.top_k(len(candidates.logits))
    excess = exponent - 1 or 1e-9
    log_k = (math.log(excess / -math.expm1(-excess * math.log(vocab_size))) + most_surprise * math.log(2)) / exponent
    return candidates.top_k(max(int(math.exp(min(log_k, 30))), 1))


def mirostat_2(candidates: Candidates, most_surprise: float) -> Ids:
    least_surprise = _kernels.logarithm(candidates.exp_sum())
    return _within(candidates, max(most_surprise * math.log(2) - least_surprise, 0))


def _within(candidates: Candidates, distance: float) -> Ids:
    return np.flatnonzero(candidates.logits >= np.float32(candidates.highest() - min(distance, 1e30)))
