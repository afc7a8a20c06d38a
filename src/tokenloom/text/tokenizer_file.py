"""A model's tokenizer.json, and what it says about each token."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import tokenizers

from tokenloom.errors import SetupError
from tokenloom.text.shield import Author, Shield
from tokenloom.text.vocabulary import Vocabulary

_ANY_SIZE = 1 << 31
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Tokens that end a turn, which some models' configs leave out of their end tokens.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
# Byte-level BPE writes a printable Latin-1 byte as itself, and the others as characters from U+0100 on.
_BYTE_LEVEL_ALPHABET = {0x100 + index: byte for index, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}


class Pipeline(msgspec.Struct):
    """The steps around the model, as the file writes them."""

    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class ReplyTokens(NamedTuple):
    """What a model's reply format says about its tokens."""

    markers: Sequence[str] = ()  # the texts that its parser looks for; a token inside one is read as text
    ends: Sequence[str] = ()  # tokens that end a turn, whatever the model's files say


NO_REPLY_TOKENS = ReplyTokens()


class TokenizerFile:
    """It needs nothing from the weights, so a broken file is found before they are read."""

    def __init__(
        self, text: str, named_tokens: Mapping[str, str] | None = None, end_tokens: Sequence[int] = ()
    ) -> None:
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(text)
            self.pipeline = msgspec.json.decode(text, type=Pipeline)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"the model's tokenizer cannot be read: {error}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.named_tokens = dict(named_tokens or {})
        self._stated_ends = tuple(end_tokens)
        # Like transformers, take a named token as special even where the file lists it as an ordinary one.
        added = self.tokenizer.get_added_tokens_decoder()
        for name in self.named_tokens.values():
            token = self.tokenizer.token_to_id(name)
            if token is not None and token not in added:
                self.tokenizer.add_special_tokens([name])
        self.added: dict[int, Any] = self.tokenizer.get_added_tokens_decoder()
        self._special = {
            token for token, added in self.added.items() if added.special and not _BYTE_TOKEN.fullmatch(added.content)
        }

    def id_of(self, text: str, size: int) -> int | None:
        token: int | None = self.tokenizer.token_to_id(text)
        return token if token is not None and token < size else None

    def token_bytes(self, size: int) -> list[bytes]:
        """What each of the first `size` tokens stands for."""
        is_byte_level = "ByteLevel" in _types_in(self.pipeline.decoder)
        data = [b""] * size
        for piece, token in self.tokenizer.get_vocab(with_added_tokens=False).items():
            if token < size:
                data[token] = _from_byte_level(piece) if is_byte_level else _from_sentencepiece(piece)
        for token, added in self.added.items():
            if token < size and (token in self._special or not data[token]):
                data[token] = added.content.encode()
        return data

    def vocabulary(self, data: Sequence[bytes], reply: ReplyTokens) -> Vocabulary:
        special = (token for token in self._special if token < len(data) and not self._is_in(reply, token))
        ends = (token for token in self.end_tokens(len(data), reply) if token in self.added)
        return Vocabulary(tuple(data), frozenset([*special, *ends]))

    def shield(self, vocabulary: Vocabulary) -> Shield:
        unusable = {token for token in self.added if token >= vocabulary.size}
        tokens = {
            Author.MODEL: unusable | vocabulary.control,
            Author.SYSTEM: unusable | self._special | vocabulary.control,
            Author.USER: self.markup(vocabulary.size),
        }
        return Shield({author: [self.added[token].content for token in own] for author, own in tokens.items()})

    def markup(self, size: int) -> set[int]:
        """The added tokens that some author's text must not turn into."""
        return {
            token
            for token, added in self.added.items()
            if token in self._special or token >= size or _MARKUP.fullmatch(added.content)
        }

    def markup_texts(self) -> list[str]:
        return [self.added[token].content for token in sorted(self.markup(_ANY_SIZE))]

    def end_tokens(self, size: int, reply: ReplyTokens, more: Sequence[int] = ()) -> tuple[int, ...]:
        """One that comes inside a reply is left out. gpt-oss's `<|end|>` ends only a message of its turn."""
        usual = self.tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))
        turn_ends = [token for token in map(self.tokenizer.token_to_id, _TURN_ENDS) if token in self._special]
        own = [token for token in map(self.tokenizer.token_to_id, reply.ends) if token in self.added]
        found = dict.fromkeys([usual, *turn_ends, *self._stated_ends, *own, *more])
        ends = [token for token in found if token is not None and 0 <= token < size]
        return tuple([token for token in ends if not self._is_in(reply, token)] or ends)

    def end_texts(self) -> set[str]:
        """Of the end tokens that the model's files name."""
        ends = self.end_tokens(_ANY_SIZE, NO_REPLY_TOKENS)
        return {self.added[token].content for token in ends if token in self.added}

    def _is_in(self, reply: ReplyTokens, token: int) -> bool:
        return token in self.added and any(self.added[token].content in marker for marker in reply.markers)


def _types_in(decoder: Mapping[str, Any] | None) -> Iterator[str]:
    if decoder is not None:
        yield decoder.get("type", "")
        for part in decoder.get("decoders", ()):
            yield from _types_in(part)


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_LEVEL_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # it is outside that alphabet, so it stands for itself
        return piece.encode()


def _from_sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()
