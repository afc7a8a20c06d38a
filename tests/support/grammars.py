"""Trying text against a grammar, and walking one at random."""

import random

import numpy as np
import tokenizers

from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding.closing import Closer
from tokenloom.decoding.closing_hints import closing_hints
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.guide import Constraints, Guide
from tokenloom.options import OutputFormat
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, TokenizerFile


def byte_file(special=()):
    """A token for each byte, and these special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    base = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    base.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    base.decoder = tokenizers.decoders.ByteLevel()
    base.add_special_tokens(sorted({"<s>", "</s>", *special}))
    return TokenizerFile(base.to_str(), {"bos_token": "<s>", "eos_token": "</s>"})


def tokenizer_from(file, reply=NO_REPLY_TOKENS):
    return HfTokenizer(file, file.tokenizer.get_vocab_size(), reply)


BYTES = tokenizer_from(byte_file())
_COMPILER = GrammarCompiler(BYTES)


class Language:
    """The texts that a constraint allows. Use `in`."""

    def __init__(self, value=None, kind="json", strict=True, layout=None, compiler=_COMPILER, tokenizer=BYTES):
        self._output = None if value is None else OutputFormat(kind, value, strict, "schema")
        self._compiled = compiler.compile(self._output, layout or ReplyLayout())
        self._tokenizer = tokenizer
        self.grammar, self.layout = self._compiled.grammars[0], self._compiled.layout
        self.ignored = list(self._compiled.ignored)

    def __contains__(self, text):
        return accepts(self.grammar, self._tokenizer, text)

    def closer(self):
        return Closer(self._tokenizer, closing_hints(self._output, self._compiled.answer, self.layout))

    def shortest(self):
        return self._tokenizer.decode(self.closer().first(self.grammar, 10**6))

    def sample(self, seed, most=200):
        """A random text. None if the walk does not end in time; it fails at a dead end."""
        tokens = wander(Guide(Constraints(self.grammar), self._tokenizer, most), self._tokenizer, seed)
        if tokens[-1] not in self._tokenizer.end_tokens:
            return None
        text = text_of(tokens, self._tokenizer)
        assert text in self, f"the walk met a dead end at {text!r}"
        return text

    def closed_sample(self, seed, spare, thinking_budget=None):
        """A random text under `close_json`, with so many tokens more than the shortest takes."""
        closer = self.closer()
        shortest = closer.first(self.grammar, 10**6)
        constraints = Constraints(self.grammar, self.layout.start.thinking, thinking_budget, closer, shortest)
        tokens = wander(Guide(constraints, self._tokenizer, len(shortest) + spare), self._tokenizer, seed)
        assert len(tokens) <= len(shortest) + spare
        return text_of(tokens, self._tokenizer)


def accepts(grammar, tokenizer, text):
    tokens = tokenizer.encode_bytes(text.encode())
    return grammar.count_valid([*tokens, tokenizer.end_tokens[0]]) == len(tokens) + 1


def wander(guide, tokenizer, seed):
    """Any path that the masks allow, with a liking for punctuation so that it gets somewhere."""
    rng, tokens = random.Random(seed), guide.take_forced()
    marks = [tokenizer.vocabulary.single_bytes[byte] for byte in b"\"'{}[]),:<\\\n01-ab"] + [tokenizer.end_tokens[0]]
    while guide.remaining_tokens:
        bits = np.unpackbits(guide.mask().view(np.uint8), bitorder="little").view(bool)
        liked = [mark for mark in marks if bits[mark]]
        token = int(rng.choice(liked if liked and rng.random() < 0.6 else np.flatnonzero(bits)))
        tokens += [token] * guide.accept(token) + guide.take_forced()
    return tokens


def text_of(tokens, tokenizer):
    return tokenizer.decode([token for token in tokens if token not in tokenizer.end_tokens])
