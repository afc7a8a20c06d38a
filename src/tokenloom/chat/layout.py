"""What one answer may hold. Its grammar and its parser are both made from this."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tokenloom.chat.formats import MOST_SPACE, SLOT, CallFormat, Envelope, Thinking
from tokenloom.grammar.schema.values import Value
from tokenloom.options import Tool

LONGEST_ID = 40
_AFTER_A_NAME = r'(?=[<>\[\]{}"\n])'  # no tool's name holds these


@dataclass(frozen=True)
class ReplyStart:
    """The state in which a prompt leaves the answer."""

    thinking: Thinking | None = None  # None if it may not think
    envelopes: tuple[Envelope, ...] = ()
    is_in_envelope: bool = False  # the prompt has opened the first of them


class HeadPatterns(NamedTuple):
    """Each matches up to a call's arguments, with each slot in a group such as `name_0`."""

    first: re.Pattern[str]  # from after the trigger
    later: re.Pattern[str]  # from after the arguments of the call before
    longest: int


@dataclass(frozen=True)
class ReplyLayout:
    """It holds no state, so a request's choices share one."""

    start: ReplyStart = field(default_factory=ReplyStart)
    calls: CallFormat | None = None
    tools: tuple[Tool, ...] = ()  # those that may be called
    prose: bool = True  # whether free text may come before a call, or instead of one
    many_calls: bool = True
    must_call: bool = False
    banned: tuple[str, ...] = ()  # the openings of calls, where the prompt has tools but none may be called
    schemas: Mapping[str, Value] = field(default_factory=dict, repr=False, compare=False)  # by tool, once compiled

    @property
    def envelopes(self) -> list[Envelope]:
        """Those that the text has to be in."""
        return [each for each in self.start.envelopes if not each.is_optional]

    @property
    def free_text_exits(self) -> list[str]:
        """The markers that end a stretch in which any text may come."""
        exits = [self.start.thinking.closing] if self.start.thinking else []
        return [*exits, *(self.calls.arguments.exits if self.calls else ())]

    @cached_property
    def bare_starts(self) -> list[str]:
        """How a call begins that has no trigger."""
        calls = self.calls
        if calls is None or not calls.bare:
            return []
        heads = (head.replace("{name}", tool.name) for head in calls.spellings(calls.head) for tool in self.tools)
        return [calls.lead + SLOT.split(head)[0] for head in heads]

    @cached_property
    def head_patterns(self) -> HeadPatterns:
        calls = self.calls
        assert calls is not None, "only a layout with tools has any"
        names = "|".join(re.escape(tool.name) for tool in sorted(self.tools, key=lambda tool: -len(tool.name)))
        slots = {"{name}": names, "{id}": rf"[\w-]{{1,{LONGEST_ID}}}", "{index}": "[0-9]+"}

        def pattern(text: str, suffix: str | None = None) -> str:
            """With a suffix, the first slot of each kind is a named group."""
            parts = SLOT.split(text)
            pieces = []
            for place, part in enumerate(parts):
                if part not in slots:
                    pieces.append(re.escape(part))
                elif suffix is not None and part not in parts[:place]:
                    pieces.append(f"(?P<{part[1:-1]}_{suffix}>{slots[part]})")
                else:
                    pieces.append(f"(?:{slots[part]})")
            return "".join(pieces) + (_AFTER_A_NAME if text.endswith("{name}") else "")

        heads = "|".join(pattern(head, str(number)) for number, head in enumerate(calls.spellings(calls.head)))
        leads = "|".join(map(re.escape, calls.spellings(calls.lead)))
        tails = "|".join(map(pattern, calls.spellings(calls.tail)))
        between = rf"(?:{tails})\s{{0,{MOST_SPACE}}}{re.escape((calls.separator or '').lstrip())}"
        longest_name = max(len(tool.name) for tool in self.tools)
        longest = sum(map(len, calls.markers)) + 4 * (longest_name + LONGEST_ID)
        return HeadPatterns(re.compile(f"(?:{leads})(?:{heads})"), re.compile(f"{between}(?:{heads})"), longest)
