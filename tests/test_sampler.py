"""The sampler against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import _kernels
from tokenloom.decoding import penalties
from tokenloom.decoding.logits import mask_of
from tokenloom.decoding.rules import TokenRules
from tokenloom.decoding.sampler import Sampler
from tokenloom.options import Options

HISTORY = np.array([5, 6, 7, 5, 9, 9, 6, 9])
PROMPT = 3
KERNELS = _kernels.LogitKernels.on(_kernels.instruction_sets()[0])


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def keep(logits, kept):
    out = np.full_like(logits, -np.inf)
    out[kept] = logits[kept]
    return out


def by_mass(logits, order, mass):
    return keep(logits, order[: np.searchsorted(np.cumsum(softmax(logits)[order]), mass) + 1])


def entropy(logits):
    p = softmax(logits[np.isfinite(logits)])
    return -(p * np.log(p)).sum()


def heated(logits, o):
    if not o.dynatemp_range:
        return logits / o.temperature
    low, high = max(o.temperature - o.dynatemp_range, 0), o.temperature + o.dynatemp_range
    return logits / (low + (high - low) * (entropy(logits) / np.log(np.isfinite(logits).sum())) ** o.dynatemp_exponent)


def reference(logits, o, allowed):
    logits = logits.astype(np.float64)
    for token, bias in o.logit_bias:
        logits[token] += -np.inf if bias is None else bias
    window = o.repeat_last_n or len(HISTORY)
    for token in set(HISTORY[-window:]):
        logits[token] *= 1 / o.repetition_penalty if logits[token] > 0 else o.repetition_penalty
    said = list(HISTORY[PROMPT:][-window:])
    for token in set(said):
        logits[token] -= o.presence_penalty + o.frequency_penalty * said.count(token)
    logits = keep(logits, allowed)
    logits = logits if o.temperature_last else heated(logits, o)
    if o.top_n_sigma:
        logits = keep(logits, logits >= logits.max() - o.top_n_sigma * logits[np.isfinite(logits)].std())
    if o.top_k:
        logits = keep(logits, np.argsort(-logits)[: o.top_k])
    if o.tfs < 1:
        order = np.argsort(-logits)[: np.isfinite(logits).sum()]
        bends = np.abs(np.diff(softmax(logits)[order], 2))
        logits = keep(logits, order[: max(np.argmax(np.cumsum(bends / bends.sum()) > o.tfs), 1)])
    if o.typical_p < 1:
        with np.errstate(divide="ignore"):
            logits = by_mass(logits, np.argsort(np.abs(-np.log(softmax(logits)) - entropy(logits))), o.typical_p)
    if o.top_p < 1:
        logits = by_mass(logits, np.argsort(-logits), o.top_p)
    logits = keep(logits, softmax(logits) >= o.min_p * softmax(logits).max())
    logits = keep(logits, softmax(logits) >= o.top_a * softmax(logits).max() ** 2)
    if o.xtc_probability:
        top = [token for token in np.argsort(-logits)[:200] if softmax(logits)[token] >= o.xtc_threshold]
        logits[top[:-1]] = -np.inf
    return softmax(heated(logits, o) if o.temperature_last else logits)


def sampler_for(tokenizer, **fields):
    options = Options(seed=1, **fields)
    return options, Sampler(options, TokenRules(options, tokenizer, constrained=False), KERNELS, 0, PROMPT)


def row(tokenizer, seed):
    logits = np.random.default_rng(seed).standard_normal(tokenizer.vocabulary.size, np.float32) * 3
    logits[5:10] += [11, 10, -9, 10, 12]
    return logits


def distribution(candidates, size):
    full = np.zeros(size)
    full[slice(None) if candidates.ids is None else candidates.ids] = softmax(candidates.logits.astype(np.float64))
    return full


SETTINGS = [
    {},
    {"temperature": 0.4},
    {"top_k": 7},
    {"top_p": 0.8},
    {"top_p": 0.0},
    {"top_p": 0.97, "temperature": 1.6},
    {"min_p": 0.02},
    {"typical_p": 0.4},
    {"top_a": 0.3},
    {"top_n_sigma": 1.2, "top_k": 900},
    {"tfs": 0.95},
    {"xtc_probability": 1, "xtc_threshold": 0.01},
    {"dynatemp_range": 0.6, "dynatemp_exponent": 2},
    {"temperature": 3, "temperature_last": True, "min_p": 0.05},
    {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    {"repetition_penalty": 1.4, "frequency_penalty": -0.7, "repeat_last_n": 2},
    {"logit_bias": [[9, False], [100, 14.5]]},
    {"temperature": 0.7, "top_k": 50, "typical_p": 0.95, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1},
]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("fields", SETTINGS, ids=str)
def test_the_distribution_matches_the_reference(tokenizer, fields, masked):
    size = tokenizer.vocabulary.size
    allowed = np.arange(0, size, 3 if masked else 1)
    for seed in range(3):
        options, sampler = sampler_for(tokenizer, **fields)
        candidates, place = sampler.draw(row(tokenizer, seed), HISTORY, mask_of(allowed, size) if masked else None)
        expected = reference(row(tokenizer, seed), options, allowed)
        assert np.abs(distribution(candidates, size) - expected).sum() < 1e-4
        assert expected[candidates.token_at(place)] > 0


def chi_squared(tokens, probabilities):
    """How many standard deviations the counts are from what is expected. Rare tokens are counted together."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    rare = expected < 10
    if expected[rare].any():
        counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    return (((counts - expected) ** 2 / expected).sum() - len(counts) + 1) / np.sqrt(2 * (len(counts) - 1))


@pytest.mark.parametrize(
    "fields", [{"temperature": 1.5}, {"top_k": 30, "temperature": 2}, {"top_p": 0.9, "temperature": 2}], ids=str
)
def test_draws_follow_the_distribution(tokenizer, fields):
    options, sampler = sampler_for(tokenizer, **fields)
    logits, history = row(tokenizer, 0)[:3000], np.zeros(PROMPT + 10_000, int)
    draws = [sampler.draw(logits.copy(), history[: PROMPT + position], None) for position in range(10_000)]
    tokens = [candidates.token_at(place) for candidates, place in draws]
    assert chi_squared(tokens, reference(logits, options, np.arange(3000))) < 3.5


def test_the_noise_of_neighbouring_tokens_and_positions_is_independent(tokenizer):
    _, sampler = sampler_for(tokenizer)
    weights = np.ones(16, np.float32)
    tokens = np.array([KERNELS.draw(weights, None, sampler.noise_key(position)) for position in range(40_000)])
    assert chi_squared(tokens[::2] * 16 + tokens[1::2], np.full(256, 1 / 256)) < 3.5


def test_a_draft_with_like_logits_mostly_draws_the_same_token(tokenizer):
    """With a draw from the running sum, a flat distribution would hardly ever agree."""
    _, sampler = sampler_for(tokenizer)
    random = np.random.default_rng(0)
    logits, error = random.standard_normal((2, tokenizer.vocabulary.size), np.float32)
    agreed = []
    for position in range(300):
        history = np.zeros(PROMPT + position, int)
        token, lead = sampler.guess(logits + error / 5, history, None)
        agreed.append((lead, token == sampler.draw(logits.copy(), history, None)[1]))
    assert np.mean([same for _, same in agreed]) > 0.8
    assert all(same for lead, same in agreed if lead > 1.2)


@given(
    temperature=st.sampled_from([0, 1e-4, 0.3, 1, 2.5]),
    top_k=st.sampled_from([0, 1, 40, 10**6]),
    top_p=st.sampled_from([0, 0.5, 0.95, 1]),
    min_p=st.sampled_from([0, 0.03, 1]),
    logit_bias=st.sampled_from([[], [[9, False], [100, 14.5], [5, -1]]]),
    position=st.integers(0, 1000),
)
def test_a_batch_in_one_native_call_draws_the_very_same_tokens(tokenizer, position, **fields):
    options, sampler = sampler_for(tokenizer, **fields)
    rows = np.stack([row(tokenizer, position + offset).round(offset) for offset in range(3)])  # some have ties
    biases = TokenRules(options, tokenizer, constrained=False).as_biases
    settings = [(*sampler.basic_settings(position + offset), *biases) for offset in range(3)]
    draws = [sampler.draw(rows[at].copy(), np.zeros(PROMPT + position + at, int), None) for at in range(3)]
    drawn = _kernels.Cpu(_kernels.ThreadPool(2), _kernels.instruction_sets()[0]).sample(rows, rows.shape[1], settings)
    assert [token for token, _ in drawn] == [candidates.token_at(place) for candidates, place in draws]


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_matches_the_reference(tokenizer, version):
    _, sampler = sampler_for(tokenizer, mirostat=version, mirostat_tau=3, mirostat_eta=0.3)
    cap, size = 6.0, tokenizer.vocabulary.size
    for step in range(12):
        logits = row(tokenizer, step).astype(np.float64)
        order, p = np.argsort(-logits), np.sort(softmax(logits))[::-1]
        t = np.log(np.arange(2, 101) / np.arange(1, 100))
        s = (t * np.log(p[:99] / p[1:100])).sum() / (t * t).sum()
        count = (
            int(((s - 1) * 2**cap / (1 - size ** (1 - s))) ** (1 / s)) if version == 1 else (-np.log2(p) <= cap).sum()
        )
        expected = softmax(keep(logits, order[: max(count, 1)]))
        candidates, place = sampler.draw(row(tokenizer, step), np.zeros(PROMPT + step, int), None)
        assert np.abs(distribution(candidates, size) - expected).sum() < 1e-4
        cap -= 0.3 * (-np.log2(expected[candidates.token_at(place)]) - 3)


@given(
    tokens=st.lists(st.integers(0, 3), min_size=1, max_size=40),
    allowed=st.integers(1, 3),
    window=st.none() | st.integers(0, 20),
)
def test_dry_matches_the_reference(tokens, allowed, window):
    seen, expected = tokens if window is None else tokens[max(len(tokens) - window, 0) :], np.zeros(4)
    for end in range(1, len(seen)):
        run = 0
        while run < end and seen[end - 1 - run] == seen[-1 - run] != 3:
            run += 1
        if run >= allowed and seen[end] != 3:
            expected[seen[end]] = min(expected[seen[end]], -0.8 * 1.1 ** (run - allowed))
    logits = np.zeros(4, np.float32)
    options = Options(dry_multiplier=0.8, dry_base=1.1, dry_allowed_length=allowed, dry_penalty_last_n=window)
    penalties.penalize_runs(logits, np.array(tokens), np.array([False, False, False, True]), options)
    assert np.allclose(logits, expected)


@pytest.mark.parametrize(
    "fields", [{"banned_tokens": [8]}, {"allowed_token_ids": [9]}, {"stop_token_ids": [8], "min_tokens": 99}]
)
def test_the_grammar_wins_over_anything_that_would_leave_nothing(tokenizer, fields):
    candidates, place = sampler_for(tokenizer, **fields)[1].draw(
        row(tokenizer, 0), HISTORY, mask_of([8], tokenizer.vocabulary.size)
    )
    assert candidates.token_at(place) == 8
