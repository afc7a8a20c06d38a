"""Draws one choice's tokens."""

import hashlib
import math
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom import _kernels
from tokenloom.decoding import penalties, truncation
from tokenloom.decoding.rows import KERNELS, Ids, Mask, Row, softmax
from tokenloom.decoding.rules import TokenRules
from tokenloom.events import EngineError
from tokenloom.options import Options

_GREEDY_BELOW = 1e-5
_TOKEN_DRAW, _XTC_DRAW = 0, 1


@dataclass(slots=True)
class Pool:
    """The tokens still in the running. While that is the whole vocabulary, there are no `ids`."""

    logits: Row
    ids: Ids | None = None

    def keep(self, places: Ids) -> None:
        self.logits, self.ids = self.logits[places], places if self.ids is None else self.ids[places]

    def token_at(self, place: int) -> int:
        return place if self.ids is None else int(self.ids[place])


class Sampler:
    """Each random number is a function of the seed, the choice and the position, so no draw depends on another."""

    def __init__(self, options: Options, rules: TokenRules, choice: int, prompt_length: int) -> None:
        self._options = options
        self._rules = rules
        self._prompt_length = prompt_length
        self._key = f"{secrets.randbits(64) if options.seed is None else options.seed} {choice}"
        self._surprise_caps = [(-1, 2 * options.mirostat_tau)]  # mirostat's state, after each position

    def draw(self, logits: Row, tokens: Ids, mask: Mask | None, banned_here: Collection[int] = ()) -> tuple[Pool, int]:
        """Returns the distribution that was drawn from, and the place drawn in it. `logits` is overwritten."""
        position = len(tokens) - self._prompt_length
        self._push(logits, tokens)
        self._restrict(logits, position, mask, banned_here)
        pool = Pool(logits)
        options = self._options
        if not options.temperature_last:
            if options.top_k and not (options.dynatemp_range or options.top_n_sigma):
                pool.keep(truncation.top_k(logits, options.top_k))  # the same result, with far less to divide
            self._heat(pool)
        if len(pool.logits) > 1:
            for places in self._truncations(pool, position):
                pool.keep(places)
        if options.temperature_last:
            self._heat(pool)
        if options.mirostat:
            return pool, self._mirostat(pool, position)
        weights = np.empty_like(pool.logits)
        KERNELS.exp_sum(pool.logits, KERNELS.highest(pool.logits), weights)
        return pool, _kernels.draw(weights, self.fraction(position))

    def fraction(self, position: int) -> float:
        """How far through the probability mass the draw at this position of the answer lands."""
        return self._random(position, _TOKEN_DRAW)

    def _random(self, position: int, draw: int) -> float:
        digest = hashlib.blake2b(f"{self._key} {position} {draw}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53

    def _push(self, logits: Row, tokens: Ids) -> None:
        if len(self._rules.biased):
            logits[self._rules.biased] += self._rules.biases
        penalties.penalize(logits, tokens, self._prompt_length, self._options)
        if self._options.dry_multiplier:
            penalties.penalize_runs(logits, tokens, self._rules.breaks, self._options)

    def _restrict(self, logits: Row, position: int, mask: Mask | None, banned_here: Collection[int]) -> None:
        """The grammar's mask always holds. Each other restriction holds unless it would leave nothing."""
        rules = self._rules
        if rules.allowed is not None:
            both = rules.allowed if mask is None else rules.allowed & mask
            mask = both if both.any() else mask
        if mask is not None:
            KERNELS.apply_mask(logits, mask)
        if not math.isfinite(KERNELS.highest(logits)):
            raise EngineError("no token can be drawn: the model's logits are not finite")
        bans = [rules.banned]
        if position < self._options.min_tokens:
            bans.append(rules.too_early)
        if banned_here:
            bans.append(np.array(list(banned_here)))
        for banned in filter(len, bans):
            before = logits[banned]
            logits[banned] = -np.inf
            if KERNELS.highest(logits) == -np.inf:
                logits[banned] = before

    def _heat(self, pool: Pool) -> None:
        temperature, spread = self._options.temperature, self._options.dynatemp_range
        if spread:
            lowest = max(temperature - spread, 0)
            temperature = (
                lowest + (temperature + spread - lowest) * _disorder(pool.logits) ** self._options.dynatemp_exponent
            )
        if temperature < _GREEDY_BELOW:
            pool.keep(truncation.top_k(pool.logits, 1))
        elif temperature != 1:
            pool.logits -= KERNELS.highest(pool.logits)
            pool.logits /= temperature

    def _truncations(self, pool: Pool, position: int) -> Iterator[Ids]:
        """Lazy, so that each one sees what the last has left."""
        options = self._options
        if options.top_n_sigma:
            yield truncation.top_n_sigma(pool.logits, options.top_n_sigma)
        if 0 < options.top_k < len(pool.logits):
            yield truncation.top_k(pool.logits, options.top_k)
        if options.tfs < 1:
            yield truncation.tail_free(pool.logits, options.tfs)
        if options.typical_p < 1:
            yield truncation.typical(pool.logits, options.typical_p)
        if options.top_p < 1:
            yield truncation.top_p(pool.logits, options.top_p)
        if options.min_p:
            yield truncation.min_p(pool.logits, options.min_p)
        if options.top_a:
            yield truncation.top_a(pool.logits, options.top_a)
        if options.xtc_probability and self._random(position, _XTC_DRAW) < options.xtc_probability:
            yield truncation.exclude_top_choices(pool.logits, options.xtc_threshold)

    def _mirostat(self, pool: Pool, position: int) -> int:
        options, caps = self._options, self._surprise_caps
        while caps[-1][0] >= position:  # the answer has been rewound
            caps.pop()
        cap = caps[-1][1]
        if options.mirostat == 1:
            pool.keep(truncation.mirostat_1(pool.logits, cap, self._rules.vocab_size))
        else:
            pool.keep(truncation.mirostat_2(pool.logits, cap))
        probabilities = softmax(pool.logits)
        place = _kernels.draw(probabilities, self.fraction(position))
        caps.append((position, cap - options.mirostat_eta * (-math.log2(probabilities[place]) - options.mirostat_tau)))
        return place


def _disorder(logits: Row) -> float:
    """The entropy, as a share of the most that so many candidates could have."""
    count = int(np.count_nonzero(logits > -np.inf))
    probabilities = softmax(logits)
    probabilities = probabilities[probabilities > 0]
    entropy = -float((probabilities * np.log(probabilities)).sum(dtype=np.float64))
    return max(entropy, 0.0) / math.log(count) if count > 1 else 0.0
