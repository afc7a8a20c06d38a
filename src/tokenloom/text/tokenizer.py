"""From text to tokens, in the three ways that the server needs."""

import codecs
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from tokenloom.errors import SetupError
from tokenloom.text.vocabulary import Vocabulary, settings_of

_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Tokens that end a turn, which some models' configs leave out of their end tokens.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _without_leading_space(settings: Any) -> Any:
    if isinstance(settings, list):
        return [_without_leading_space(item) for item in settings if item.get("type") != "Prepend"]
    if not isinstance(settings, dict):
        return settings
    changes = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: changes.get(key, _without_leading_space(value)) for key, value in settings.items()}


class Tokenizer:
    def __init__(
        self,
        tokenizer_json: str,
        size: int,
        named_tokens: Mapping[str, str] | None = None,
        end_tokens: Sequence[int] = (),
    ) -> None:
        try:
            self._base = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"the model's tokenizer cannot be read: {error}") from None
        self._base.no_padding()
        self._base.no_truncation()
        self.named_tokens = dict(named_tokens or {})
        self._base.add_special_tokens([text for text in self.named_tokens.values() if self._is_unmarked(text)])
        self.vocabulary = Vocabulary(self._base, size)
        self._added: dict[int, Any] = self._base.get_added_tokens_decoder()
        control = [added.content for added in self._added.values() if added.special]
        markup = [added.content for added in self._added.values() if added.special or _MARKUP.fullmatch(added.content)]
        ends = [self.named_tokens.get("eos_token", ""), *(text for text in _TURN_ENDS if text in control)]
        found = dict.fromkeys([*map(self._base.token_to_id, ends), *end_tokens])
        self.end_tokens = tuple(token for token in found if token is not None and 0 <= token < size)
        self._markup = re.compile(_any_of(markup))
        # A token's first character, wherever one begins: so tokens that overlap are all found.
        self._in_control, self._in_markup = (re.compile(f"(?={_any_of(texts)})(?s:.)") for texts in (control, markup))
        # Digits, so that they pass unchanged through whatever a template does to a string.
        self._shield, self._alias = (f"{secrets.randbelow(10**24):024}" for _ in range(2))

    def _is_unmarked(self, text: str) -> bool:
        added = self._base.get_added_tokens_decoder()
        return (token := self._base.token_to_id(text)) is not None and token not in added

    def id_of(self, text: str) -> int | None:
        token: int | None = self._base.token_to_id(text)
        return token

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, which may hold control tokens."""
        return _encode(self._base, text, add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Where each token of `encode` begins, in characters."""
        (encoding,) = self._base.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets, reached = [], 0
        for start, end in encoding.offsets:
            offsets.append(min(start, reached) if end > start else reached)  # some tokenizers trim spaces off a token
            reached = max(reached, end)
        return offsets

    def decoded_offsets(self, tokens: Sequence[int]) -> list[int]:
        """Where each token begins in the text of `decode`."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [0, *accumulate(len(decoder.decode(self.vocabulary.data[token])) for token in tokens[:-1])]

    def encode_fragment(self, text: str) -> list[int]:
        """Text from the middle of an answer: it gains no leading space, and spells out control tokens."""
        tokenizer, originals = self._fragment_twin
        return [originals.get(token, token) for token in _encode(tokenizer, text)]

    def encode_bytes(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, which may begin or end inside a character."""
        tokens = []
        for run in re.split("([\udc80-\udcff]+)", data.decode(errors="surrogateescape")):
            wanted = run.encode(errors="surrogateescape")
            found = self.encode_fragment(run) if run and not "\udc80" <= run[0] <= "\udcff" else []
            if b"".join(self.vocabulary.data[token] for token in found) != wanted:  # a normalizer has changed it
                found = [self.vocabulary.single_bytes[byte] for byte in wanted if byte in self.vocabulary.single_bytes]
            tokens += found
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self.vocabulary.data[token] for token in tokens).decode(errors="replace")

    def shield(self, text: str, markup_too: bool) -> str:
        """Marks the control tokens in someone's text, so that `encode_shielded` leaves them as text."""
        return (self._in_markup if markup_too else self._in_control).sub(rf"\g<0>{self._shield}", text)

    def unshield(self, text: str) -> str:
        return text.replace(self._shield, "")

    def apart_at_shields(self, text: str) -> list[str]:
        return text.split(self._shield)

    def encode_shielded(self, text: str) -> list[int]:
        """A rendered chat prompt. The template's own control tokens count; shielded ones are spelled out."""
        if self._shield not in text:
            return _encode(self._base, text)
        tokenizer, originals = self._aliased
        aliased = self._markup.sub(lambda match: f"<{self._alias}{match[0]}", text)
        return [originals.get(token, token) for token in _encode(tokenizer, self.unshield(aliased))]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A twin whose markup tokens go by names that nobody can type."""
        names = {
            token: f"<{self._alias}{added.content}" if self._markup.fullmatch(added.content) else added.content
            for token, added in self._added.items()
        }
        return self._twin(self._base, names)

    @cached_property
    def _fragment_twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        parts = {
            part: _without_leading_space(settings_of(getattr(self._base, part)))
            for part in ("normalizer", "pre_tokenizer")
        }
        parts["normalizer"] = None if (parts["normalizer"] or {}).get("type") == "Prepend" else parts["normalizer"]
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        pipeline = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": empty, **parts}))
        control = self.vocabulary.control
        return self._twin(pipeline, {t: a.content for t, a in self._added.items() if t not in control}, strip=False)

    def _twin(
        self, pipeline: tokenizers.Tokenizer, names: dict[int, str], strip: bool = True
    ) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Our model with other added tokens, and the real id for each of theirs."""
        twin = tokenizers.Tokenizer(self._base.model)
        twin.normalizer, twin.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
        like = self._added
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    name,
                    lstrip=strip and like[token].lstrip,
                    rstrip=strip and like[token].rstrip,
                    single_word=like[token].single_word,
                    normalized=like[token].normalized,
                )
                for token, name in names.items()
            ]
        )
        return twin, {own: token for token, name in names.items() if (own := twin.token_to_id(name)) is not None}


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    if len(text) < 2000:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only the batch calls release the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
