"""libllama's own tokenizer, for the kinds that we cannot rebuild from a file's metadata."""

import ctypes
from collections.abc import Sequence

import llama_cpp as llama

from tokenloom.backends.llamacpp import LlamaCppBackend
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.text.tokenizer import Tokenizer


class LlamaCppTokenizer(Tokenizer):
    def __init__(self, checkpoint: Checkpoint, backend: LlamaCppBackend) -> None:
        self._backend = backend  # it owns the vocabulary's memory
        self._vocab = llama.llama_model_get_vocab(backend.model)
        size = backend.traits.vocab_size
        ends = [token for token in range(size) if llama.llama_vocab_is_eog(self._vocab, token)]
        super().__init__(checkpoint.tokenizer_json, size, checkpoint.named_tokens, [*checkpoint.end_tokens, *ends])
        piece = ctypes.create_string_buffer(4096)
        for token in range(size):
            length = llama.llama_token_to_piece(self._vocab, token, piece, len(piece), 0, True)
            self.vocabulary.data[token] = piece[: max(length, 0)]  # type: ignore[call-overload]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenize(text, add_special_tokens, True)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens, plain = self.encode(text, add_special_tokens), self.encode(text, False)
        return [0] * (len(tokens) - len(plain)) + [min(offset, len(text)) for offset in self.decoded_offsets(plain)]

    def encode_fragment(self, text: str) -> list[int]:
        return self._tokenize(text, False, False)

    def encode_shielded(self, text: str) -> list[int]:
        return [token for piece in self.apart_at_shields(text) for token in self.encode(piece, False)]

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * (4 * len(data) + 16))()
        count = llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        found: Sequence[int] = tokens[: max(count, 0)]
        return list(found)
