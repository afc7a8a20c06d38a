"""How a family of models writes a reply, declared once for the prompt, the grammar and the parser."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.chat.arguments import ArgumentSyntax, Literal

MOST_SPACE = 2  # characters of white space between the parts of a reply
SPACES = ("", "\n", " ", "\n\n")  # those that may come before the thinking
SLOT = re.compile(r"(\{(?:name|id|index)\})")


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's thinking, and where a prompt has left it."""

    opening: str
    closing: str
    before_closing: str = ""  # the white space that the model writes on each side of it
    after_closing: str = ""
    is_message: bool = False  # it is a message of its own, so its closing is just what any prompt ends with
    opened: bool = False  # the prompt has opened it already; otherwise the answer may begin by doing so
    skipped_by: str = ""  # a call's trigger, with which the model may pass over a thought that the prompt has opened

    @property
    def ending(self) -> str:
        return self.before_closing + self.closing + self.after_closing

    @property
    def openings(self) -> list[str]:
        return [space + self.opening for space in SPACES]

    @property
    def refusals(self) -> list[str]:
        """Some models decline to think by writing the closing alone."""
        return [] if self.is_message else [space + self.closing for space in SPACES]

    @property
    def skips(self) -> list[str]:
        return [space + self.skipped_by for space in SPACES] if self.opened and self.skipped_by else []

    def after(self, turn: str) -> "Thinking | None":
        """The state in which this start of the assistant's turn leaves things. None if the thinking is over."""
        if turn.rfind(self.opening) > turn.rfind(self.closing):
            return replace(self, opened=True)
        return None if self.closing in turn else self


@dataclass(frozen=True)
class Envelope:
    """Markers around a reply's text. The turn may also end anywhere inside it."""

    opening: str
    closing: str = ""
    before_end: str | None = ""  # what comes between the closing and the end token; None if the turn goes on
    before_calls: str | None = None  # what comes between the closing and the calls; None if none may follow
    is_optional: bool = False  # it is taken off if it is there, but no grammar asks for it


@dataclass(frozen=True)
class CallFormat:
    """Calls read: trigger, lead, call, (separator, call)..., closing. A call reads: head, arguments, tail.

    In a head or a tail, `{name}` stands for the tool's name, `{id}` for an id and `{index}` for a number.
    """

    trigger: str
    head: str
    lead: str = ""
    arguments: ArgumentSyntax = field(default_factory=Literal)
    tail: str = ""
    separator: str | None = None  # None if an answer holds one call at most
    closing: str = ""
    bare: bool = False  # at the very start of an answer, the trigger may be left out
    also: tuple[tuple[str, str], ...] = ()  # the lead, head or tail, and another way in which models write it
    own_id: str = ""  # if set, a call's id has to have this form, both in answers and in the history

    @property
    def markers(self) -> tuple[str, ...]:
        parts = (self.trigger, self.lead, self.head, self.tail, self.separator or "", self.closing)
        return *parts, *(other for _, other in self.also), *self.arguments.markers

    def spellings(self, part: str) -> list[str]:
        return [part, *(other for usual, other in self.also if usual == part)]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Each call has a name and arguments."""
        written = [
            fill(self.head, call["name"], index)
            + self.arguments.write(call["arguments"])
            + fill(self.tail, call["name"], index)
            for index, call in enumerate(calls)
        ]
        separator = "\n" if self.separator is None else self.separator
        return ("" if self.bare else self.trigger) + self.lead + separator.join(written) + self.closing.rstrip()

    def around_raw_input(self, name: str) -> tuple[str, str]:
        """What comes before and after the input of a tool that has a grammar. Such a call ends the answer."""
        before, _, after = self.arguments.write({"input": "\uffff"}).partition("\uffff")
        return before, (after + fill(self.tail, name, 0) + self.closing).rstrip()


@dataclass(frozen=True)
class ReplyFormat:
    """All that one family does in its own way. A `thinking` of None leaves that to be found from the template."""

    name: str
    calls: CallFormat
    thinking: Thinking | None = None
    envelopes: tuple[Envelope, ...] = ()  # the first is the answer's
    end_tokens: tuple[str, ...] = ()  # those that a model's files may leave out
    signatures: tuple[str, ...] = ()  # any of these in a prompt with tools shows the family, if no past call does

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that a reply's parser looks for."""
        texts = [self.thinking.opening, self.thinking.closing] if self.thinking else []
        for each in self.envelopes:
            texts += [each.opening, each.closing, each.before_end or "", each.before_calls or ""]
        return *texts, *self.calls.markers

    @property
    def call_openings(self) -> list[str]:
        """Texts with which only a call begins. A bare call in plain JSON has none."""
        if self.calls.trigger:
            return [self.calls.trigger]
        starts = {SLOT.split(head)[0] for head in self.calls.spellings(self.calls.head)} if self.envelopes else set()
        # Less what an envelope begins with too, since a ban rules out the first token of its text.
        own = (start[max(len(common_prefix(start, each.opening)) for each in self.envelopes) :] for start in starts)
        return sorted({text for text in own if text})


def fill(text: str, name: str, index: int) -> str:
    """A head or a tail with something in each slot."""
    values = {"{name}": name, "{index}": str(index), "{id}": f"call{index:05}"}
    return SLOT.sub(lambda slot: values[slot[0]], text)


def common_prefix(first: str, second: str) -> str:
    size = min(len(first), len(second))
    return first[: next((place for place in range(size) if first[place] != second[place]), size)]
