"""Reading text that arrives in pieces, with generators that pause until there is enough of it."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tokenloom.text.string_matcher import StringMatcher

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]


class Reader:
    """The text that has arrived and not been taken. Its owner appends to `text`, and then resumes the generator."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, count: int) -> str:
        taken = self.text[:count]
        self.text = self.text[count:]
        return taken

    def more(self) -> Parsing[bool]:
        """Waits for text. False if none is left to come."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def starts_with(self, options: Sequence[str]) -> Parsing[bool]:
        """Looks ahead, and takes nothing."""
        while not self.text.startswith(tuple(options)):
            if self.ended or not any(option.startswith(self.text) for option in options):
                return False
            yield
        return True

    def skip(self, options: Sequence[str]) -> Parsing[str | None]:
        """Takes the first of these that comes next, if any does."""
        if not (yield from self.starts_with(options)):
            return None
        return self.take(len(next(option for option in options if self.text.startswith(option))))

    def skip_newlines(self, most: int) -> Parsing[None]:
        while most and (yield from self.skip(["\n"])):
            most -= 1

    def until(self, markers: Sequence[str], sink: Sink, trim: str = "", certain: bool = False) -> Parsing[str | None]:
        """Gives `sink` the text before a marker, less any `trim` characters at its end.

        Returns the marker, which is taken too, or None if the text ends first. If a marker is `certain`
        to come, what may be its first part is then dropped.
        """
        matcher = StringMatcher(markers)
        while (found := matcher.find(self.text)) is None:
            if self.ended:
                sink(self.take(matcher.settled(self.text) if certain else len(self.text)))
                self.text = ""
                return None
            sink(self.take(len(self.text[: matcher.settled(self.text)].rstrip(trim))))
            yield
        sink(self.take(found[0]).rstrip(trim))
        return self.take(len(found[1]))

    def collect(self, marker: str) -> Parsing[str | None]:
        """The text before a marker, or None if the marker never comes."""
        parts: list[str] = []
        found = yield from self.until([marker], parts.append)
        return None if found is None else "".join(parts)

    def match(self, pattern: re.Pattern[str], longest: int) -> Parsing[re.Match[str] | None]:
        """Waits for the text to begin with a match, of at most so many characters, and takes it."""
        while (found := pattern.match(self.text)) is None:
            if self.ended or len(self.text) > longest:
                return None
            yield
        self.take(found.end())
        return found
