"""Penalties on repetition. They are worked out from the tokens so far, and keep no state."""

import numpy as np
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
    followers = np.arange(1, len(tokens))
    longest: dict[int, int] = {}
    for length in range(1, min(_LONGEST_RUN, len(tokens)) + 1):
        followers = followers[followers >= length]
        followers = followers[tokens[followers - length] == tokens[-length]]
        if breaks[tokens[-length]] or len(followers) == 0:
            break
        if length >= options.dry_allowed_length:
            longest.update(dict.fromkeys(np.unique(tokens[followers]).tolist(), length))
    for token, length in longest.items():
        if not breaks[token]:
            penalty = options.dry_multiplier * options.dry_base ** (length - options.dry_allowed_length)
            logits[token] -= min(penalty, _LARGEST_PENALTY)
