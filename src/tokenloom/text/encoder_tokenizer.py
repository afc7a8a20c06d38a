"""Texts and pairs of texts, as the tokens that an embedding model or a reranker reads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom import cancellation

_CHARACTERS_AT_ONCE = 1 << 18  # tokenizing takes some hundred bytes of memory for each


class Tokenized(NamedTuple):
    tokens: NDArray[np.int32]
    types: NDArray[np.int32]


class _Part(NamedTuple):
    """One of the texts, or a special token around them."""

    text: int | None
    token: int
    type: int


class EncoderTokenizer:
    """Any thread may use it. As in sentence-transformers, a special token that is spelled in a text is that token.

    It cuts texts itself: the library would keep what it cuts off, and for a pair every combination of the pieces.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, for_pairs: bool, lowers_case: bool) -> None:
        self.library = tokenizer
        self._lowers_case = lowers_case
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self._parts = _find_parts(tokenizer, for_pairs)
        self.num_special = sum(part.text is None for part in self._parts)
        self.highest_type = max(part.type for part in self._parts)

    def encode(self, texts: Sequence[str], query: str | None, cut_at: int | None) -> Iterator[Tokenized]:
        """Each text, after the query if there is one. `cut_at` counts the special tokens too."""
        first = [] if query is None else [next(self._ids([query]))]
        for ids in self._ids(texts):
            own = [*first, ids]
            if cut_at is not None:
                lengths = _share(list(map(len, own)), cut_at - self.num_special)
                own = [each[:length] for each, length in zip(own, lengths, strict=True)]
            pieces = [[part.token] if part.text is None else own[part.text] for part in self._parts]
            types = np.repeat([part.type for part in self._parts], list(map(len, pieces)))
            yield Tokenized(np.array([token for piece in pieces for token in piece], np.int32), types.astype(np.int32))

    def count_leading(self, prompt: str) -> int:
        """The tokens at the start of an input that come from this prompt, or before it."""
        before = next(index for index, part in enumerate(self._parts) if part.text is not None)
        return before + len(next(self._ids([prompt])))

    def _ids(self, texts: Sequence[str]) -> Iterator[list[int]]:
        batch: list[str] = []
        size = 0
        for index, text in enumerate(texts, 1):
            batch.append(text.lower() if self._lowers_case else text)
            size += len(text)
            if size >= _CHARACTERS_AT_ONCE or index == len(texts):
                cancellation.check()
                yield from (each.ids for each in self.library.encode_batch_fast(batch, add_special_tokens=False))
                batch = []
                size = 0


def _find_parts(tokenizer: tokenizers.Tokenizer, for_pairs: bool) -> list[_Part]:
    """By what it puts around texts of one token."""
    probes = [tokenizer.encode("a", add_special_tokens=False) for _ in range(2 if for_pairs else 1)]
    for index, probe in enumerate(probes):
        probe.truncate(1)
        probe.set_sequence_id(index)
    whole = tokenizer.post_process(probes[0], probes[1] if for_pairs else None)
    texts = iter(range(len(probes)))
    return [
        _Part(None if is_special else next(texts), token, kind)
        for is_special, token, kind in zip(whole.special_tokens_mask, whole.ids, whole.type_ids, strict=True)
    ]


def _share(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. Of a pair the longer is cut first, as in transformers."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    of_shorter = min(*lengths, room // 2)
    return [of_shorter, room - of_shorter] if lengths[0] <= lengths[1] else [room - of_shorter, of_shorter]
