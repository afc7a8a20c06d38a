"""Draws one choice's tokens."""

import hashlib
import math
import secrets
from collections.abc import Collection, Iterator

import numpy as np

from tokenloom import _kernels
from tokenloom.decoding import penalties, truncation
from tokenloom.decoding.logits import Candidates, Ids, Logits, Mask
from tokenloom.decoding.rules import TokenRules
from tokenloom.errors import EngineError
from tokenloom.options import Options

GREEDY_BELOW = _kernels.GREEDY_BELOW
NOT_FINITE = "no token can be drawn: the model's logits are not finite"
_TOKEN_DRAW = 0
_XTC_DRAW = 1
_BITS_IN_A_NAT = 1.4426950408889634
_NO_BIASES = (np.zeros(0, np.int64), np.zeros(0, np.float32))


class Sampler:
    """Each random number is a function of the seed, the choice and the position, so no draw depends on another.

    It draws by Gumbel-max, with noise for each token: kernels/sampling.h says why.
    A *position* here counts from the start of the answer.
    """

    def __init__(
        self, options: Options, rules: TokenRules, kernels: _kernels.LogitKernels, choice: int, prompt_length: int
    ) -> None:
        self._options = options
        self._rules = rules
        self._kernels = kernels
        self._prompt_length = prompt_length
        self._key = f"{secrets.randbits(64) if options.seed is None else options.seed} {choice}"
        self._surprise_caps = [(-1, 2 * options.mirostat_tau)]  # mirostat's state, after each position

    def draw(
        self, logits: Logits, tokens: Ids, mask: Mask | None, banned_here: Collection[int] = ()
    ) -> tuple[Candidates, int]:
        """Returns the distribution that was drawn from, and the place drawn in it. `logits` is overwritten.

        `tokens` are the prompt and the answer so far. Drawing at an earlier position than last time rewinds.
        """
        options = self._options
        position = len(tokens) - self._prompt_length
        self._apply_penalties(logits, tokens)
        self._restrict(logits, position, mask, banned_here)
        candidates = Candidates(self._kernels, logits)
        if not options.temperature_last:
            if options.top_k and not (options.dynatemp_range or options.top_n_sigma):
                candidates.keep(candidates.top_k(options.top_k))  # the same result, with far less to divide
            self._apply_temperature(candidates)
        if len(candidates.logits) > 1:
            for places in self._truncations(candidates, position):
                candidates.keep(places)
        if options.temperature_last:
            self._apply_temperature(candidates)
        if options.mirostat:
            return candidates, self._mirostat(candidates, position)
        return candidates, candidates.draw(self.noise_key(position))

    def guess(self, logits: Logits, tokens: Ids, mask: Mask | None) -> tuple[int, float]:
        """What `draw` is likely to take, from a draft model's logits; and by how much that token leads the next.

        It changes no state, and leaves out the rarer truncations. `logits` is overwritten.
        """
        position = len(tokens) - self._prompt_length
        self._apply_penalties(logits, tokens)
        self._restrict(logits, position, mask, ())
        return self._kernels.sample(logits, (*self.basic_settings(position), *_NO_BIASES))

    def basic_settings(self, position: int) -> tuple[float, int, float, float, int]:
        """The temperature, top_k, top_p, min_p and the noise's key."""
        options = self._options
        top_k = min(options.top_k, self._rules.vocab_size)
        return options.temperature, top_k, options.top_p, options.min_p, self.noise_key(position)

    def noise_key(self, position: int) -> int:
        """64 bits, from which each token's noise at this position follows."""
        return self._random_bits(position, _TOKEN_DRAW)

    def _random_bits(self, position: int, draw: int) -> int:
        return int.from_bytes(hashlib.blake2b(f"{self._key} {position} {draw}".encode(), digest_size=8).digest())

    def _apply_penalties(self, logits: Logits, tokens: Ids) -> None:
        if len(self._rules.biased):
            logits[self._rules.biased] += self._rules.biases
        penalties.penalize(logits, tokens, self._prompt_length, self._options)
        if self._options.dry_multiplier:
            penalties.penalize_runs(logits, tokens, self._rules.breaks, self._options)

    def _restrict(self, logits: Logits, position: int, mask: Mask | None, banned_here: Collection[int]) -> None:
        """The grammar's mask always holds. Each other restriction holds unless it would leave nothing."""
        rules = self._rules
        if rules.allowed is not None:
            both = rules.allowed if mask is None else rules.allowed & mask
            mask = both if both.any() else mask
        if mask is not None:
            self._kernels.apply_mask(logits, mask)
        if not math.isfinite(self._kernels.highest(logits)):
            raise EngineError(NOT_FINITE)
        bans = [rules.banned]
        if position < self._options.min_tokens:
            bans.append(rules.too_early)
        if banned_here:
            bans.append(np.array(list(banned_here)))
        for banned in filter(len, bans):
            before = logits[banned]
            logits[banned] = -np.inf
            if self._kernels.highest(logits) == -np.inf:
                logits[banned] = before

    def _apply_temperature(self, candidates: Candidates) -> None:
        options = self._options
        temperature = options.temperature
        if options.dynatemp_range:
            lowest = max(temperature - options.dynatemp_range, 0)
            highest = temperature + options.dynatemp_range
            temperature = lowest + (highest - lowest) * _normalized_entropy(candidates) ** options.dynatemp_exponent
        if temperature < GREEDY_BELOW:
            candidates.keep(candidates.top_k(1))
        elif temperature != 1:
            candidates.logits -= candidates.highest()
            candidates.logits /= temperature

    def _truncations(self, candidates: Candidates, position: int) -> Iterator[Ids]:
        """Lazy, so that each one sees what the last has left."""
        options = self._options
        if options.top_n_sigma:
            yield truncation.top_n_sigma(candidates, options.top_n_sigma)
        if 0 < options.top_k < len(candidates.logits):
            yield candidates.top_k(options.top_k)
        if options.tfs < 1:
            yield truncation.tail_free(candidates, options.tfs)
        if options.typical_p < 1:
            yield truncation.typical(candidates, options.typical_p)
        if options.top_p < 1:
            yield truncation.top_p(candidates, options.top_p)
        if options.min_p:
            yield truncation.min_p(candidates, options.min_p)
        if options.top_a:
            yield truncation.top_a(candidates, options.top_a)
        if options.xtc_probability and self._random_bits(position, _XTC_DRAW) < options.xtc_probability * 2**64:
            yield truncation.exclude_top_choices(candidates, options.xtc_threshold)

    def _mirostat(self, candidates: Candidates, position: int) -> int:
        options = self._options
        caps = self._surprise_caps
        while caps[-1][0] >= position:  # the answer has been rewound
            caps.pop()
        cap = caps[-1][1]
        if options.mirostat == 1:
            candidates.keep(truncation.mirostat_1(candidates, cap, self._rules.vocab_size))
        else:
            candidates.keep(truncation.mirostat_2(candidates, cap))
        place = candidates.draw(self.noise_key(position))
        surprise = (candidates.log_sum_exp() - float(candidates.logits[place])) * _BITS_IN_A_NAT
        caps.append((position, cap - options.mirostat_eta * (surprise - options.mirostat_tau)))
        return place


def _normalized_entropy(candidates: Candidates) -> float:
    """The entropy, as a share of the most that so many candidates could have."""
    possible = np.flatnonzero(candidates.logits > -np.inf)
    if len(possible) < 2:
        return 0.0
    entropy = float((candidates.softmax()[possible] * candidates.surprise(possible)).sum(dtype=np.float64))
    return max(entropy, 0.0) / _kernels.logarithm(len(possible))
