"""Keeps what people write as text, even where it spells one of the model's own tokens."""

import enum
import io
import re
import secrets
from collections.abc import Collection, Iterator, Mapping

from tokenloom import cancellation

_CHARACTERS_AT_ONCE = 1 << 14  # a search holds the GIL, so a long text is searched in parts


class Author(enum.Enum):
    """Whose text it is, which decides the tokens that it must not turn into."""

    MODEL = enum.auto()  # the start of the answer, to be continued: control tokens
    SYSTEM = enum.auto()  # system messages and earlier answers: all special tokens, a reply's markers too
    USER = enum.auto()  # users and tools: added markup as well, such as <think> and </tool_response>


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of these texts."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def secret_digits() -> str:
    """A mark that nobody can type. Digits pass unchanged through whatever a template does to a string."""
    return f"{secrets.randbelow(10**24):024}"


class Shield:
    """Puts a secret mark after the first character of each token's spelling, before the chat template runs.

    In the rendered prompt, a spelling that is whole is then the template's own, and becomes its token. One that is
    broken by a mark is somebody's text, and `Tokenizer.encode_shielded` spells it out.
    """

    def __init__(self, spellings: Mapping[Author, Collection[str]]) -> None:
        self.mark = secret_digits()
        self._patterns = {author: any_of(texts) for author, texts in spellings.items()}
        self._longest = max((len(text) for texts in spellings.values() for text in texts), default=0)

    def apply(self, text: str, author: Author, max_length: int) -> str:
        """Raises OverflowError if the marks take the text past `max_length`."""
        shielded = io.StringIO(newline="")
        copied = 0
        for start in self._starts(text, self._patterns[author]):
            shielded.write(text[copied : start + 1] + self.mark)
            copied = start + 1
            if shielded.tell() > max_length:
                raise OverflowError
        return shielded.getvalue() + text[copied:]

    def remove(self, text: str) -> str:
        return text.replace(self.mark, "")

    def _starts(self, text: str, pattern: re.Pattern[str]) -> Iterator[int]:
        """Where each spelling begins, overlapping ones included."""
        for begin in range(0, len(text), _CHARACTERS_AT_ONCE):
            cancellation.check()
            end = begin + _CHARACTERS_AT_ONCE
            found = pattern.search(text, begin, end + self._longest)
            while found is not None and found.start() < end:
                yield found.start()
                found = pattern.search(text, found.start() + 1, end + self._longest)
