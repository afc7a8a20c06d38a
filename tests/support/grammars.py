"""Trying text against a grammar, and walking one at random."""

import numpy as np


def accepts(grammar, tokenizer, text):
    tokens = tokenizer.encode_bytes(text.encode())
    return grammar.count_valid([*tokens, tokenizer.end_tokens[0]]) == len(tokens) + 1


def wander(guide, tokenizer, seed):
    """Any path that the masks allow, with a liking for punctuation so that it gets somewhere."""
    rng, tokens = np.random.default_rng(seed), guide.take_forced()
    marks = [tokenizer.vocabulary.single_bytes[byte] for byte in b'"{}[],:<\\\n0-'] + [tokenizer.end_tokens[0]]
    while guide.remaining_tokens:
        bits = np.unpackbits(guide.mask().view(np.uint8), bitorder="little").view(bool)
        options, liked = np.flatnonzero(bits), [mark for mark in marks if bits[mark]]
        token = int(rng.choice(liked if len(liked) and rng.random() < 0.4 else options))
        tokens += [token] * guide.accept(token) + guide.take_forced()
    return tokens


def text_of(tokens, tokenizer):
    return tokenizer.decode([token for token in tokens if token not in tokenizer.end_tokens])
