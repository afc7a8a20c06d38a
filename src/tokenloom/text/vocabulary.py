"""The bytes that each token stands for."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def settings_of(component: Any) -> dict[str, Any] | None:
    """A tokenizer's normalizer, pre-tokenizer or decoder as it is written in tokenizer.json."""
    settings: dict[str, Any] | None = None if component is None else json.loads(component.__getstate__())
    return settings


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others as characters from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(hidden)}


def _piece_reader(tokenizer: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    decoder = json.dumps(settings_of(tokenizer.decoder))
    alphabet = _byte_level_alphabet()

    def byte_level(piece: str) -> bytes:
        try:
            return piece.translate(alphabet).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()

    def sentencepiece(piece: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    return byte_level if '"ByteLevel"' in decoder else sentencepiece


class Vocabulary:
    """`size` is the width of the logits, which may have rows that no token uses. Those stand for no bytes."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int) -> None:
        self.size = size
        self.data = [b""] * size
        read = _piece_reader(tokenizer)
        for piece, token in tokenizer.get_vocab(with_added_tokens=False).items():
            if token < size:
                self.data[token] = read(piece)
        self.control: set[int] = set()  # tokens that are no part of any text
        for token, added in tokenizer.get_added_tokens_decoder().items():
            if token < size and not _BYTE_TOKEN.fullmatch(added.content):
                self.data[token] = added.content.encode() if added.special or not self.data[token] else self.data[token]
                if added.special:
                    self.control.add(token)

    def treat_as_text(self, markers: Iterable[str]) -> None:
        """Makes control tokens readable if they occur in these markers, which a parser is going to look for."""
        joined = "\0".join(markers).encode()
        self.control -= {token for token in self.control if self.data[token] in joined}

    @cached_property
    def single_bytes(self) -> dict[int, int]:
        """The token for each byte that has one."""
        return {data[0]: token for token, data in enumerate(self.data) if len(data) == 1 and token not in self.control}

    def containing(self, texts: Iterable[str]) -> list[int]:
        """The tokens that hold one of these texts in full."""
        joined, ends = self._joined
        found = set()
        for string in {text.encode() for text in texts}:
            start = joined.find(string)
            while start >= 0:
                token = bisect_right(ends, start)
                found.add(token)
                start = joined.find(string, ends[token])
        return sorted(found - self.control)

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        return b"\xff".join(self.data), list(accumulate(len(data) + 1 for data in self.data))  # no text holds 0xff
