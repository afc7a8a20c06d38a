"""Ways to narrow the candidates. Each takes their logits and gives the places of those to keep: never none."""

import math

import numpy as np

from tokenloom import _kernels
from tokenloom.decoding.logits import KERNELS, Ids, Logits, softmax

_MIROSTAT_SAMPLE = 100
_FEW = 128


def top_k(logits: Logits, k: int) -> Ids:
    return KERNELS.top_k(logits, min(k, len(logits)))


def top_n_sigma(logits: Logits, n: float) -> Ids:
    return _within(logits, n * float(logits[logits > -np.inf].std(dtype=np.float64)))


def min_p(logits: Logits, p: float) -> Ids:
    return _within(logits, -math.log(p))


def top_a(logits: Logits, a: float) -> Ids:
    highest_probability = 1 / KERNELS.exp_sum(logits, KERNELS.highest(logits))
    return _within(logits, max(math.log(1 / a) - math.log(highest_probability), 0))


def top_p(logits: Logits, p: float) -> Ids:
    if len(logits) <= _FEW:
        weights = np.empty_like(logits)
        return _kernels.top_mass(logits, weights, p * KERNELS.exp_sum(logits, KERNELS.highest(logits), weights))
    probabilities = softmax(logits)
    # Tokens this unlikely cannot add up to the share that is left out, and most of a vocabulary is.
    likely = np.flatnonzero(probabilities >= (1 - p) / len(logits) * 0.99)
    return likely[_kernels.top_mass(logits[likely], probabilities[likely], p)]


def typical(logits: Logits, p: float) -> Ids:
    probabilities = softmax(logits)
    possible = np.flatnonzero(probabilities)
    probabilities = probabilities[possible]
    surprise = -np.log(probabilities)
    distance = np.abs(surprise - np.float32((surprise * probabilities).sum(dtype=np.float64)))
    return possible[_kernels.top_mass(-distance, probabilities, p)]


def tail_free(logits: Logits, z: float) -> Ids:
    probabilities = softmax(logits)
    bends = np.cumsum(np.abs(np.diff(np.sort(probabilities[probabilities > 0])[::-1].astype(np.float64), 2)))
    if len(bends) == 0 or bends[-1] == 0:
        return np.flatnonzero(probabilities)
    return top_k(logits, max(int(np.searchsorted(bends, z * bends[-1], side="right")), 1))


def exclude_top_choices(logits: Logits, threshold: float) -> Ids:
    probabilities = softmax(logits)
    keep = probabilities > 0
    top = np.flatnonzero(keep & (probabilities >= threshold))
    if len(top) > 1:
        keep[top] = False
        keep[top[np.argmin(probabilities[top])]] = True
    return np.flatnonzero(keep)


def mirostat_1(logits: Logits, most_surprise: float, vocab_size: int) -> Ids:
    """Fits a Zipf law to the likeliest tokens, and keeps as many as give that law this surprise."""
    best = logits[top_k(logits, _MIROSTAT_SAMPLE)].astype(np.float64)
    steps = np.diff(np.log(np.arange(1, len(best) + 1)))
    exponent = float((steps * -np.diff(best)).sum() / (steps * steps).sum()) if len(best) > 1 else 0.0
    if exponent <= 0:
        return top_k(logits, len(logits))
    excess = exponent - 1 or 1e-9
    log_k = (math.log(excess / -math.expm1(-excess * math.log(vocab_size))) + most_surprise * math.log(2)) / exponent
    return top_k(logits, max(int(math.exp(min(log_k, 30))), 1))


def mirostat_2(logits: Logits, most_surprise: float) -> Ids:
    least_surprise = math.log(KERNELS.exp_sum(logits, KERNELS.highest(logits)))
    return _within(logits, max(most_surprise * math.log(2) - least_surprise, 0))


def _within(logits: Logits, distance: float) -> Ids:
    return np.flatnonzero(logits >= np.float32(KERNELS.highest(logits) - min(distance, 1e30)))
