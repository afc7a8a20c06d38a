"""Splits an answer into reasoning, text and tool calls as it arrives."""

import re
from collections.abc import Sequence

from tokenloom.chat.custom_input import InputUnwrapper
from tokenloom.chat.formats import MOST_SPACE, SPACES, CallFormat, Envelope, Thinking, fill
from tokenloom.chat.layout import ReplyLayout, ReplyStart
from tokenloom.chat.reader import Parsing, Reader, Sink
from tokenloom.events import CallPiece, Piece, Reasoning, Text


class ReplyParser:
    """One choice's parser. Text that may be the start of a marker is held until the next `push` decides it."""

    def __init__(self, choice: int, layout: ReplyLayout) -> None:
        self.calls = 0
        self._choice = choice
        self._layout = layout
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._steps = self._answer()

    def push(self, text: str, last: bool = False) -> list[Piece]:
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _answer(self) -> Parsing[None]:
        reader = self._reader
        layout = self._layout
        if layout.start.thinking is not None:
            yield from _read_thinking(reader, layout.start.thinking, self._reasoning)
        while (trigger := (yield from self._up_to_a_call())) is not None:
            assert layout.calls is not None, "there is no trigger without them"
            head = yield from reader.match(layout.head_patterns.first, layout.head_patterns.longest)
            if head is not None:
                yield from self._calls(layout.calls, head)
                return
            if reader.ended:  # it was cut off
                return
            self._text(trigger + reader.take(1))  # an answer under a schema or a regex, which only looks like a call

    def _up_to_a_call(self) -> Parsing[str | None]:
        """Passes on the text, and takes the trigger, which may be empty. None if no call comes."""
        reader = self._reader
        layout = self._layout
        envelopes = layout.start.envelopes
        envelope = envelopes[0] if layout.start.is_in_envelope else None
        triggers = [layout.calls.trigger] if layout.calls and layout.calls.trigger else []
        while True:
            if envelope is not None:
                yield from self._in_envelope(envelope, triggers if envelope.is_optional else [])
            envelope = yield from _open_envelope(reader, envelopes)
            if envelope is None:
                break
        if layout.bare_starts and (yield from reader.starts_with(layout.bare_starts)):
            return ""
        spaced = [space + trigger for trigger in triggers for space in SPACES]
        if trigger := (yield from reader.skip(spaced)):
            return trigger
        if reader.ended and (layout.must_call or layout.envelopes):
            markers = [*spaced, *layout.bare_starts, *(each.opening for each in envelopes)]
            markers += layout.start.thinking.openings if layout.start.thinking else []
            if any(marker.startswith(reader.text) for marker in markers):  # it was cut off at its very start
                return None
        prose_ends = triggers if layout.prose else []
        return (yield from reader.until(prose_ends, self._text, trim=" \n" if prose_ends else ""))

    def _in_envelope(self, envelope: Envelope, triggers: list[str]) -> Parsing[None]:
        reader = self._reader
        closings = [envelope.closing] if envelope.closing else []
        is_certain = not envelope.is_optional and len(envelope.closing) > 3
        found = yield from reader.until([*closings, *triggers], self._text, certain=is_certain)
        if found in triggers:
            reader.text = found + reader.text
        elif found is not None:
            sequels = [text for text in (envelope.before_end, envelope.before_calls) if text]
            if not (yield from reader.skip(sequels)) and any(text.startswith(reader.text) for text in sequels):
                reader.text = ""

    def _calls(self, shape: CallFormat, head: re.Match[str] | None) -> Parsing[None]:
        reader = self._reader
        layout = self._layout
        tools = {tool.name: tool for tool in layout.tools}
        while head is not None:
            slots = {group.partition("_")[0]: text for group, text in head.groupdict().items() if text is not None}
            name = slots["name"]
            own_id = fill(shape.own_id, name, int(slots["index"])) if shape.own_id else None
            self._pieces.append(CallPiece(self._choice, self.calls, name, "", id=own_id))
            self.calls += 1
            if tools[name].grammar is not None:
                yield from self._raw_input(*shape.around_raw_input(name))
                return
            tail = fill(shape.tail.partition("{id}")[0], name, 0)
            sink = InputUnwrapper(self._arguments) if tools[name].is_custom else self._arguments
            yield from shape.arguments.read(reader, layout.schemas[name], tail, sink)
            head = yield from reader.match(layout.head_patterns.later, layout.head_patterns.longest)

    def _raw_input(self, before: str, after: str) -> Parsing[None]:
        reader = self._reader
        yield from reader.collect(before)
        while (yield from reader.until([after], self._arguments)):
            while not reader.ended and not reader.text.strip():
                yield
            if not reader.text.strip():
                return
            self._arguments(after)  # it was part of the input after all

    def _text(self, text: str) -> None:
        if text:
            self._pieces.append(Text(self._choice, text))

    def _reasoning(self, text: str) -> None:
        if text:
            self._pieces.append(Reasoning(self._choice, text))

    def _arguments(self, text: str) -> None:
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, CallPiece) and last.name is None:
            last.arguments += text
        elif text:
            self._pieces.append(CallPiece(self._choice, self.calls - 1, None, text))


class ReplyPreamble:
    """Follows what comes before the answer proper: any thinking, and the opening of any envelope."""

    def __init__(self, start: ReplyStart) -> None:
        self.has_ended = False
        self._reader = Reader()
        self._num_pushed = 0
        self._steps = self._find(start)

    def push(self, text: str) -> int:
        """Returns how many characters so far are known to come before the answer."""
        self._num_pushed += len(text)
        self._reader.text += text
        next(self._steps, None)
        return self._num_pushed - len(self._reader.text)

    def _find(self, start: ReplyStart) -> Parsing[None]:
        if start.thinking is not None:
            yield from _read_thinking(self._reader, start.thinking, len)
        if not start.is_in_envelope:
            yield from _open_envelope(self._reader, start.envelopes)
        self.has_ended = True


def _read_thinking(reader: Reader, style: Thinking, sink: Sink) -> Parsing[None]:
    if not style.opened and not (yield from reader.starts_with([*style.openings, *style.refusals])):
        return
    if (yield from reader.starts_with(style.skips)):
        return
    yield from reader.skip(style.openings)  # some models write it even if the prompt has
    yield from reader.skip_newlines(MOST_SPACE)
    yield from reader.until([style.closing], sink, trim="\n", certain=style.is_message)
    yield from reader.skip_newlines(MOST_SPACE)
    while style.is_message and (yield from reader.skip([style.opening])):  # another message of thinking
        sink("\n\n")
        yield from reader.until([style.closing], sink, certain=True)
    while not style.is_message and (yield from reader.skip([style.opening, style.closing])):  # small models stutter
        yield from reader.skip_newlines(MOST_SPACE)


def _open_envelope(reader: Reader, envelopes: Sequence[Envelope]) -> Parsing[Envelope | None]:
    opening = yield from reader.skip([each.opening for each in envelopes])
    return next((each for each in envelopes if each.opening == opening), None)
