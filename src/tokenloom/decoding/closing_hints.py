"""What `close_json` knows of a reply beforehand: whole small answers, and texts that are worth trying on the way."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenloom import cancellation
from tokenloom.chat.formats import fill
from tokenloom.chat.layout import ReplyLayout
from tokenloom.grammar.notation import JSON, Notation
from tokenloom.grammar.schema import reachable
from tokenloom.grammar.schema.values import Value
from tokenloom.options import OutputFormat

_LARGEST_VALUE = 1 << 18
_CHARACTERS_IN_VALUES = 1 << 21
_MOST_CALLS = 8


@dataclass(frozen=True)
class Hints:
    """None has to be right, since the grammar is asked about each."""

    replies: list[str] = field(default_factory=list)  # whole ones
    exits: list[str] = field(default_factory=list)  # markers that end a stretch of free text, such as thinking
    closings: list[str] = field(default_factory=list)  # texts that end a call
    values: list[str] = field(default_factory=list)  # the smallest of each kind of value, and of each required member
    literals: list[str] = field(default_factory=list)  # stretches of plain text in patterns


def closing_hints(output: OutputFormat | None, answer: Value | None, layout: ReplyLayout) -> Hints:
    """`answer` has the values of a JSON `output`, and the layout has its tools' schemas."""
    hints = Hints(exits=layout.free_text_exits)
    if output is not None:
        hints.literals.extend(literals_in(output.value, is_pattern=output.kind != "json"))
    hints.literals.extend(literals_in([tool.parameters for tool in layout.tools], is_pattern=False))
    start = layout.start
    thought = start.thinking.closing if start.thinking and start.thinking.opened else ""
    envelope = layout.envelopes[0] if layout.envelopes else None
    opening = envelope.opening if envelope and not start.is_in_envelope else ""
    hints.closings.append(opening)
    if answer is not None:
        hints.values.extend(_smallest_values([answer], JSON))
        if answer.size <= _LARGEST_VALUE:
            hints.replies.append(thought + opening + JSON.write(answer.smallest()))

    if (calls := layout.calls) is not None:
        schemas = {name: schema for name, schema in layout.schemas.items() if schema.size <= _LARGEST_VALUE}
        for name in sorted(schemas, key=lambda name: schemas[name].size + len(name))[:_MOST_CALLS]:
            text = calls.write([{"name": name, "arguments": schemas[name].smallest()}])
            hints.replies.append(thought + text)
            if envelope is not None and envelope.before_calls is not None:
                hints.replies.append(thought + opening + envelope.closing + envelope.before_calls + text)
            hints.values.append(text)
        hints.values.extend(_smallest_values(list(schemas.values()), calls.arguments.notation))
        for schema in schemas.values():
            hints.values.extend(calls.arguments.write({name: item}) for name, item in schema.smallest().items())
        hints.closings.extend([fill(calls.tail, "", 0), calls.closing.strip(), "</" if calls.arguments.exits else ""])
    return hints


def literals_in(constraint: Any, is_pattern: bool) -> Iterator[str]:
    """The stretches of plain text in a regex, or in a schema's patterns."""
    if isinstance(constraint, str) and is_pattern:
        plain = re.sub(r"\[(\\.|[^\]\\])*\]|\{[\d,]*\}|\\[A-Za-z]", "|", constraint[:2000])
        yield from (re.sub(r"\\(.)", r"\1", run) for run in re.findall(r'(?:\\.|[^\\.^$*+?()|"])+', plain))
    elif isinstance(constraint, dict | list):
        for key, value in constraint.items() if isinstance(constraint, dict) else enumerate(constraint):
            yield from literals_in(value, key == "pattern")


def _smallest_values(roots: list[Value], notation: Notation) -> Iterator[str]:
    room: float = _CHARACTERS_IN_VALUES
    for value in sorted((each for root in roots for each in reachable(root)), key=lambda value: value.size):
        cancellation.check()
        room -= 2 * value.size
        if room < 0:
            return
        smallest = value.smallest()
        yield notation.write(smallest)
        for name, item in smallest.items() if isinstance(smallest, dict) else ():
            yield notation.write_key(name) + notation.colon + notation.write(item)
