"""libllama's own tokenizer, for the kinds that we cannot rebuild from a file's metadata."""

import ctypes
import weakref
from collections.abc import Sequence

import llama_cpp as llama

from tokenloom.backends.llamacpp import load_model
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, ReplyTokens, TokenizerFile


class LlamaCppTokenizer(Tokenizer):
    """It loads the vocabulary for itself, so that it can outlive the backend."""

    def __init__(self, checkpoint: Checkpoint, file: TokenizerFile, reply: ReplyTokens = NO_REPLY_TOKENS) -> None:
        settings = llama.llama_model_default_params()
        settings.vocab_only = True
        model = load_model(checkpoint, settings)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        self._vocab = llama.llama_model_get_vocab(model)
        self._file = file
        size = llama.llama_vocab_n_tokens(self._vocab)
        piece = ctypes.create_string_buffer(4096)
        data = []
        for token in range(size):
            length = llama.llama_token_to_piece(self._vocab, token, piece, len(piece), 0, True)
            data.append(ctypes.string_at(piece, max(length, 0)))
        self.vocabulary = file.vocabulary(data, reply)
        self.shield = file.shield(self.vocabulary)
        self.named_tokens = file.named_tokens
        ends = [token for token in range(size) if llama.llama_vocab_is_eog(self._vocab, token)]
        self.end_tokens = file.end_tokens(size, reply, ends)

    def id_of(self, text: str) -> int | None:
        return self._file.id_of(text, self.vocabulary.size)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenize(text, add_special_tokens, parse_special=True)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        plain = self.encode(text, False)
        num_added = len(self.encode(text, add_special_tokens)) - len(plain)
        return [0] * num_added + [min(offset, len(text)) for offset in self.vocabulary.decoded_offsets(plain)]

    def encode_shielded(self, text: str) -> list[int]:
        return [token for part in text.split(self.shield.mark) for token in self.encode(part, False)]

    def _encode_fragment(self, text: str) -> list[int]:
        return self._tokenize(text, add_special=False, parse_special=False)

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * (4 * len(data) + 16))()
        count = llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), add_special, parse_special)
        found: Sequence[int] = tokens[: max(count, 0)]
        return list(found)
