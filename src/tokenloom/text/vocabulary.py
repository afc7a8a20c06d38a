"""The bytes that each token stands for, and which tokens are no text at all."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tokenloom import cancellation


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """It never changes once it is made, so any thread may use it and keep what it derives from it.

    A *control* token is no part of any text: no text is spelled with it, no grammar allows it, and an answer hides it.
    Those are the tokens that the tokenizer marks as special, less the markers that a reply's parser has to see, such
    as Mistral's `[THINK]`.
    """

    data: tuple[bytes, ...]  # one for each row of the logits; a row that no token uses has no bytes
    control: frozenset[int]

    @property
    def size(self) -> int:
        return len(self.data)

    @cached_property
    def single_bytes(self) -> dict[int, int]:
        """The token for each byte that has one."""
        return {data[0]: token for token, data in enumerate(self.data) if len(data) == 1 and token not in self.control}

    def spell(self, data: bytes) -> list[int]:
        """One token for each byte. A byte that has no token is left out."""
        return [self.single_bytes[byte] for byte in data if byte in self.single_bytes]

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.data[token] for token in tokens)

    def decoded_offsets(self, tokens: Sequence[int]) -> list[int]:
        """Where each token begins in the decoded text, in characters."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [0, *accumulate(len(decoder.decode(self.data[token])) for token in tokens[:-1])]

    def containing(self, texts: Iterable[str]) -> list[int]:
        """The tokens that hold one of these texts in full."""
        joined, ends = self._joined
        found = set()
        for string in {text.encode() for text in texts}:
            cancellation.check()
            start = joined.find(string)
            while start >= 0:
                token = bisect_right(ends, start)
                found.add(token)
                start = joined.find(string, ends[token])
        return sorted(found - self.control)

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        return b"\xff".join(self.data), list(accumulate(len(data) + 1 for data in self.data))  # no text holds 0xff
