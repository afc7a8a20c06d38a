"""The options that name tokens or text, checked and resolved against a vocabulary once for each request."""

from collections.abc import Sequence

import numpy as np

from tokenloom import cancellation
from tokenloom.decoding.logits import Ids, Logits, mask_of
from tokenloom.errors import RequestError
from tokenloom.options import Options
from tokenloom.text.string_matcher import StringMatcher
from tokenloom.text.tokenizer import Tokenizer


def check_tokens(tokens: Sequence[int], vocab_size: int, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{param}: token {token} is outside the vocabulary of {vocab_size} tokens", param)


class TokenRules:
    """The sampler's tables for one request. Its choices share them, and nothing changes them."""

    def __init__(
        self, options: Options, tokenizer: Tokenizer, constrained: bool, more_banned: Sequence[str] = ()
    ) -> None:
        vocabulary = tokenizer.vocabulary
        size = self.vocab_size = vocabulary.size
        for name in ("stop_token_ids", "allowed_token_ids", "banned_tokens"):
            check_tokens(getattr(options, name), size, name)
        biases: dict[int, float] = {}
        banned_strings = (*options.banned_strings, *more_banned)
        banned = {*options.banned_tokens, *vocabulary.containing(banned_strings)}
        for key, bias in options.logit_bias:
            cancellation.check()
            tokens = [key] if isinstance(key, int) else _tokens_for(key, tokenizer)
            check_tokens(tokens, size, "logit_bias")
            if bias is None:
                banned.update(tokens)
            else:
                biases.update({token: biases.get(token, 0.0) + bias for token in tokens})
        if options.allowed_token_ids and banned.issuperset(options.allowed_token_ids):
            raise RequestError("allowed_token_ids: every one of them is banned", "allowed_token_ids")
        # A grammar cannot go on past an end token, so there `ignore_eos` bans them instead.
        if options.ignore_eos and constrained:
            banned.update(tokenizer.end_tokens)
        self.ends = frozenset(() if options.ignore_eos and not constrained else tokenizer.end_tokens)
        self.stops = frozenset(options.stop_token_ids)
        self.too_early: Ids = np.array(sorted(self.ends | self.stops), np.int64)
        self.banned: Ids = np.array(sorted(banned), np.int64)
        self.biased: Ids = np.array(list(biases), np.int64)
        self.biases = np.array(list(biases.values()), np.float32)
        self.allowed = mask_of(options.allowed_token_ids, size) if options.allowed_token_ids else None
        self.breaks = np.zeros(size if options.dry_multiplier else 0, np.bool_)
        if options.dry_multiplier:
            self.breaks[[*vocabulary.containing(options.dry_sequence_breakers), *vocabulary.control]] = True
        self.stop_strings = StringMatcher(options.stop)
        self.banned_strings = StringMatcher(text.encode() for text in banned_strings)
        # For samplers that know only biases: a ban is one of minus infinity.
        self.as_biases = self._biases_with_bans(self.banned)
        self.as_early_biases = self._biases_with_bans(np.concatenate([self.banned, self.too_early]))

    @property
    def may_ban_everything(self) -> bool:
        return len(self.banned) + len(self.too_early) >= self.vocab_size

    def _biases_with_bans(self, banned: Ids) -> tuple[Ids, Logits]:
        bans = np.full(len(banned), -np.inf, np.float32)
        return np.concatenate([self.biased, banned]), np.concatenate([self.biases, bans])


def _tokens_for(text: str, tokenizer: Tokenizer) -> list[int]:
    token = tokenizer.id_of(text)
    return [token] if token is not None and token in tokenizer.vocabulary.control else tokenizer.encode_fragment(text)
