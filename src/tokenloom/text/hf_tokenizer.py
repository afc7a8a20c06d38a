"""The tokenizer of most models, run by Hugging Face's library."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from tokenloom.text.shield import any_of, secret_digits
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, ReplyTokens, TokenizerFile

_SHORT_TEXT = 2000  # characters that take less time to tokenize than getting the GIL back would


class HfTokenizer(Tokenizer):
    """`size` is the width of the logits."""

    def __init__(self, file: TokenizerFile, size: int, reply: ReplyTokens = NO_REPLY_TOKENS) -> None:
        self._file = file
        self.vocabulary = file.vocabulary(file.token_bytes(size), reply)
        self.shield = file.shield(self.vocabulary)
        self.named_tokens = file.named_tokens
        self.end_tokens = file.end_tokens(size, reply)
        self._markup = file.markup(size)
        self._markup_pattern = any_of([file.added[token].content for token in self._markup])
        self._alias = f"<{secret_digits()}"

    def id_of(self, text: str) -> int | None:
        return self._file.id_of(text, self.vocabulary.size)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._file.tokenizer, text, add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        (encoding,) = self._file.tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets = []
        reached = 0
        for start, end in encoding.offsets:
            offsets.append(min(start, reached) if end > start else reached)  # some tokenizers trim spaces off a token
            reached = max(reached, end)
        return offsets

    def encode_shielded(self, text: str) -> list[int]:
        if self.shield.mark not in text:
            return self.encode(text, add_special_tokens=False)
        # Cutting the text at the marks would change the tokens around them. So the template's own markup is given
        # secret names, and the rest is read whole by a tokenizer that knows markup by no other.
        aliased = self._markup_pattern.sub(lambda match: self._alias + match[0], text)
        return self._aliased.encode(self.shield.remove(aliased))

    def _encode_fragment(self, text: str) -> list[int]:
        return self._for_fragments.encode(text)

    @cached_property
    def _aliased(self) -> "_Variant":
        names = {token: added.content for token, added in self._file.added.items()}
        for token in self._markup:
            names[token] = self._alias + names[token]
        return _Variant(self._file, self._file.tokenizer, names, strips_spaces=True)

    @cached_property
    def _for_fragments(self) -> "_Variant":
        stated = self._file.pipeline
        spec = {
            "version": "1.0",
            "model": {"type": "BPE", "vocab": {}, "merges": []},
            "normalizer": _without_leading_space(stated.normalizer),
            "pre_tokenizer": _without_leading_space(stated.pre_tokenizer),
        }
        names = {
            token: added.content
            for token, added in self._file.added.items()
            if token < self.vocabulary.size and token not in self.vocabulary.control
        }
        return _Variant(self._file, tokenizers.Tokenizer.from_str(json.dumps(spec)), names, strips_spaces=False)


class _Variant:
    """The file's model behind the normalizer and pre-tokenizer of `pipeline`, with these added tokens alone."""

    def __init__(
        self, file: TokenizerFile, pipeline: tokenizers.Tokenizer, names: Mapping[int, str], strips_spaces: bool
    ) -> None:
        self._tokenizer = tokenizers.Tokenizer(file.tokenizer.model)
        self._tokenizer.normalizer = pipeline.normalizer
        self._tokenizer.pre_tokenizer = pipeline.pre_tokenizer
        self._tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    name,
                    lstrip=strips_spaces and file.added[token].lstrip,
                    rstrip=strips_spaces and file.added[token].rstrip,
                    single_word=file.added[token].single_word,
                    normalized=file.added[token].normalized,
                )
                for token, name in names.items()
            ]
        )
        self._real_ids = {self._tokenizer.token_to_id(name): token for token, name in names.items()}

    def encode(self, text: str) -> list[int]:
        return [self._real_ids.get(token, token) for token in _encode(self._tokenizer, text, False)]


def _without_leading_space(step: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A normalizer or pre-tokenizer, less whatever puts a space before the text."""
    if step is None or step.get("type") == "Prepend":
        return None
    changed = dict(step)
    for key in changed.keys() & {"normalizers", "pretokenizers"}:
        changed[key] = [kept for kept in map(_without_leading_space, step[key]) if kept is not None]
    if step.get("type") == "ByteLevel":
        changed["add_prefix_space"] = False
    if step.get("type") == "Metaspace":
        changed.pop("add_prefix_space", None)  # the older spelling
        changed["prepend_scheme"] = "never"
    return changed


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) < _SHORT_TEXT:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only the batch calls release the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
