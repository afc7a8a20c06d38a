"""Penalties on repetition. They are worked out from the tokens so far, and keep no state."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenloom.decoding.logits import Ids, Logits
from tokenloom.options import Options

_LONGEST_RUN = 50  # longer runs are penalized as this long
_LARGEST_PENALTY = 1e6


def _last(tokens: Ids, count: int | None) -> Ids:
    return tokens if count is None else tokens[max(len(tokens) - count, 0) :]


def penalize(logits: Logits, tokens: Ids, prompt_length: int, options: Options) -> None:
    if options.repetition_penalty != 1:
        seen = _last(tokens, options.repeat_last_n)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / options.repetition_penalty, values * options.repetition_penalty)
    if options.frequency_penalty or options.presence_penalty:
        said = _last(tokens[prompt_length:], options.repeat_last_n)
        np.subtract.at(logits, said, np.float32(options.frequency_penalty))
        logits[said] -= np.float32(options.presence_penalty)


def penalize_runs(logits: Logits, tokens: Ids, breaks: NDArray[np.bool_], options: Options) -> None:
    """DRY: where the last tokens have come before, the token that followed them then is penalized."""
    tokens = _last(tokens, options.dry_penalty_last_n)
    if len(tokens) < 2 or breaks[tokens[-1]]:
        return
    # The run to look for is the end of the text, back to the last breaker.
    ending = tokens[-_LONGEST_RUN:]
    if len(breakers := np.flatnonzero(breaks[ending])):
        ending = ending[breakers[-1] + 1 :]
    # Each earlier place of the last token ends a run. Its length is how far the tokens before it match too.
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    padded = np.concatenate([np.full(len(ending), -1), tokens]).astype(np.int32)
    before = sliding_window_view(padded, len(ending) + 1)[ends]
    matches = before == np.array([-2, *ending], np.int32)  # the first column never matches, so every run ends
    lengths = matches[:, ::-1].argmin(axis=1)
    followers = tokens[ends + 1]
    counted = (lengths >= options.dry_allowed_length) & ~breaks[followers]
    # Each pair of a token and a length as one number. Sorted, a token's longest run comes last, and so is kept.
    runs = np.unique(followers[counted] * (_LONGEST_RUN + 1) + lengths[counted])
    for token, length in dict(divmod(run, _LONGEST_RUN + 1) for run in runs.tolist()).items():
        penalty = options.dry_multiplier * options.dry_base ** (length - options.dry_allowed_length)
        logits[token] -= min(penalty, _LARGEST_PENALTY)
