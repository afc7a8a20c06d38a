"""A way of writing tool calls, declared once for the prompt, the grammar and the parser."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom.options import Tool
from tokenloom.text.reader import Parsing, Reader, Sink


def _read_json(reader: Reader, tool: Tool, sink: Sink) -> Parsing[None]:
    return reader.json_object(sink)


def _write_json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: trigger, lead, call, (separator, call)..., closing.

    A call reads: before_name, the name, after_name, the arguments, after_arguments.
    """

    name: str
    trigger: str
    before_name: str
    after_name: str
    lead: str = ""
    after_arguments: str = ""
    separator: str | None = None  # None if an answer holds one call at most
    closing: str = ""
    bare: bool = False  # at the very start of an answer, the trigger may be left out
    loose_lead: bool = False  # a space may come between the trigger and the lead
    id_marker: str = ""  # the model may write an id of its own after the name, behind this
    id_field: bool = False  # or after the arguments, as a JSON field
    short_ids: bool = False  # the template insists on ids of nine letters and digits
    after_free_text: str = ""  # what ends an argument that is written as it is, with no quotes
    syntax: Literal["json", "xml"] = "json"
    read_arguments: Callable[[Reader, Tool, Sink], Parsing[None]] = _read_json
    write_arguments: Callable[[Any], str] = _write_json

    @property
    def markers(self) -> tuple[str, ...]:
        return self.trigger, self.before_name, self.after_name, self.after_arguments, self.closing, self.id_marker

    def head(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def around_raw_input(self) -> tuple[str, str]:
        """What comes before and after the input of a tool that has a grammar. Such a call ends the answer."""
        before, _, after = self.write_arguments({"input": "\uffff"}).partition("\uffff")
        return before, after + self.after_arguments + self.closing

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Each call has a name and arguments."""
        written = [self.head(c["name"]) + self.write_arguments(c["arguments"]) + self.after_arguments for c in calls]
        return ("" if self.bare else self.trigger) + self.lead + (self.separator or "\n").join(written) + self.closing
