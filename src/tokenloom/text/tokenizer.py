"""What the server needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from tokenloom import cancellation
from tokenloom.text.shield import Shield
from tokenloom.text.vocabulary import Vocabulary

# Tokenizing takes some hundred bytes for each character, so a text of unknown size is first tried in parts.
_CHARACTERS_AT_ONCE = 1 << 14
_MOST_TOKENS_FROM_A_CUT = 32


class Tokenizer(ABC):
    """It never changes once it is made, and any thread may use it.

    Some models have tokens past the end of their embedding table. `encode` and `encode_shielded` may give those, so
    their caller checks; the other methods never do.
    """

    vocabulary: Vocabulary
    shield: Shield
    named_tokens: Mapping[str, str]  # bos_token and the like
    end_tokens: tuple[int, ...]  # the first is the usual one

    @abstractmethod
    def id_of(self, text: str) -> int | None:
        """The token of this name, if there is one."""

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, in which the spelling of a control token is that token."""

    @abstractmethod
    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Where each token of `encode` begins, in characters."""

    @abstractmethod
    def encode_shielded(self, text: str) -> list[int]:
        """A rendered chat prompt. The template's own tokens count; those that `shield` has marked are spelled out."""

    @abstractmethod
    def _encode_fragment(self, text: str) -> list[int]:
        """As `encode_fragment`, but it may give tokens past the embedding table."""

    def encode_fragment(self, text: str) -> list[int]:
        """Text from the middle of an answer: it gains no leading space, and spells out control tokens."""
        tokens = self._encode_fragment(text)
        if max(tokens, default=0) >= self.vocabulary.size:
            return self.vocabulary.spell(text.encode())
        return tokens

    def encode_bytes(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, which may begin or end inside a character."""
        tokens = []
        runs = re.split("([\udc80-\udcff]+)", data.decode(errors="surrogateescape"))  # text and stray bytes, in turn
        for index, run in enumerate(runs):
            wanted = run.encode(errors="surrogateescape")
            found = self.encode_fragment(run) if run and index % 2 == 0 else []
            if self.vocabulary.join(found) != wanted:  # they are stray bytes, or a normalizer has changed the text
                found = self.vocabulary.spell(wanted)
            tokens += found
        return tokens

    def encode_start(self, text: str, max_tokens: int) -> list[int]:
        """The first tokens of a fragment. Those of a long one spell it rightly, but may differ from the usual ones."""
        tokens: list[int] = []
        for part in _parts(text):
            if len(tokens) >= max_tokens:
                break
            tokens += self.encode_fragment(part)
        return tokens[:max_tokens]

    def count_at_least(self, text: str, enough: int) -> int:
        """A lower bound on the tokens in a text, in little memory. It stops counting once that is above `enough`."""
        count = 0
        for part in _parts(text):
            if count > enough:
                break
            count += max(len(self.encode(part, add_special_tokens=False)) - _MOST_TOKENS_FROM_A_CUT, 0)
        return count

    def decode(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.join(tokens).decode(errors="replace")


def _parts(text: str) -> Iterator[str]:
    for start in range(0, len(text), _CHARACTERS_AT_ONCE):
        cancellation.check()
        yield text[start : start + _CHARACTERS_AT_ONCE]
