"""Splits an answer into reasoning, text and tool calls as it arrives."""

from dataclasses import dataclass

from tokenloom.errors import RequestError
from tokenloom.events import CallPiece, Piece, Reasoning, Text
from tokenloom.options import Tool
from tokenloom.text.reader import Parsing, Reader
from tokenloom.text.reasoning import MOST_NEWLINES_AFTER, Thinking
from tokenloom.text.tool_formats.base import ToolFormat


@dataclass(frozen=True)
class ReplyLayout:
    """What an answer may hold. The grammar and the parser are both made from it."""

    thinking: Thinking | None = None
    tool_format: ToolFormat | None = None
    tools: tuple[Tool, ...] = ()  # those that may be called
    prose: bool = True  # whether free text may come before a call, or instead of one
    many_calls: bool = True
    must_call: bool = False

    @property
    def free_text_exits(self) -> list[str]:
        """The markers that end a stretch in which any text may come."""
        exits = [self.thinking.closing] if self.thinking else []
        if self.tool_format is not None and self.tool_format.after_free_text:
            exits.append(self.tool_format.after_free_text)
        return exits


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
        if layout.thinking is not None:
            yield from self._thinking(layout.thinking)
        if layout.tool_format is not None and (yield from self._up_to_a_call(layout.tool_format)):
            yield from self._calls(layout.tool_format)
            return
        while (yield from reader.more()):
            self._text(reader.take(len(reader.text)))

    def _thinking(self, style: Thinking) -> Parsing[None]:
        reader = self._reader
        if not style.opened:
            if not (yield from reader.starts_with([style.opening])):
                return
            reader.take(len(style.opening))
        yield from reader.skip_newlines(MOST_NEWLINES_AFTER)
        yield from reader.until([style.closing], self._reasoning, trim="\n")
        yield from reader.skip_newlines(MOST_NEWLINES_AFTER)

    def _up_to_a_call(self, shape: ToolFormat) -> Parsing[bool]:
        """Passes on any prose, and takes the trigger. False if no call comes."""
        reader = self._reader
        if shape.bare and (yield from reader.starts_with([shape.head(tool.name) for tool in self._layout.tools])):
            return True
        if not self._layout.prose and not (yield from reader.starts_with([shape.trigger])):
            if self._layout.must_call:
                reader.text = ""  # a call that was cut off at its very start
            return False
        return (yield from reader.until([shape.trigger], self._text, trim=" \n")) is not None

    def _calls(self, shape: ToolFormat) -> Parsing[None]:
        reader = self._reader
        tools = {tool.name: tool for tool in self._layout.tools}
        while shape.before_name == "" or (yield from reader.collect(shape.before_name)) is not None:
            name = yield from reader.collect(shape.after_name)
            if name is None:
                return
            name = name.partition(shape.id_marker)[0] if shape.id_marker else name
            if name not in tools:  # an answer under a regex or a grammar, which only looks like a call
                raise RequestError(
                    "the constrained answer spells the start of a tool call; drop one of the two", "tools"
                )
            self._pieces.append(CallPiece(self._choice, self.calls, name, ""))
            self.calls += 1
            if tools[name].grammar is not None:
                yield from self._raw_input(*shape.around_raw_input())
                return
            yield from shape.read_arguments(reader, tools[name], self._arguments)
            if shape.before_name == "" and (yield from reader.collect(shape.trigger)) is None:
                return

    def _raw_input(self, before: str, after: str) -> Parsing[None]:
        yield from self._reader.collect(before)
        while (yield from self._reader.until([after], self._arguments)) and (yield from self._reader.more()):
            self._arguments(after)  # it was part of the input after all

    def _text(self, text: str) -> None:
        if text:
            self._pieces.append(Text(self._choice, text))

    def _reasoning(self, text: str) -> None:
        if text:
            self._pieces.append(Reasoning(self._choice, text))

    def _arguments(self, text: str) -> None:
        if text:
            self._pieces.append(CallPiece(self._choice, self.calls - 1, None, text))
