"""Made-up conversations, whose renderings show what a template does."""

import json
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import date
from typing import Any

from tokenloom.chat.formats import common_prefix
from tokenloom.chat.messages import Message, tool_call
from tokenloom.chat.template import Template, TemplateOverrun, TemplateRefusal
from tokenloom.chat.tool_prompt import tool_declaration
from tokenloom.options import Tool

# Every word that a probe makes up matches this.
MADE_UP = re.compile(r"Zq[a-z]+")
QUESTION = "Zqquestion"
NEXT_QUESTION = "Zqnext"
ANSWER = "Zqanswer"
THOUGHT = "Zqthought"
DESCRIPTION = "Zqdescription"
NAMES = ("Zqfirst", "Zqsecond")
IDS = ("abcdefghx", "abcdefghy")
# In sorted order, since some templates sort them.
TEXT_KEY, NUMBER_KEY, LIST_KEY = "Zqka", "Zqkb", "Zqkc"
TEXT = "Zqtext"
NUMBER = 7531
ARGUMENTS = {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}
RICH_ARGUMENTS = ARGUMENTS | {LIST_KEY: ["Zqitem", "Zqother"]}

_PROPERTIES = {
    TEXT_KEY: {"type": "string", "description": "A text."},
    NUMBER_KEY: {"type": "integer", "description": "A number."},
    LIST_KEY: {"type": "array", "items": {"type": "string"}, "description": "A list."},
}
TOOLS = tuple(
    Tool(name, DESCRIPTION, {"type": "object", "properties": _PROPERTIES, "required": [TEXT_KEY]}) for name in NAMES
)
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_ ]+\]")


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calling(*arguments: Mapping[str, Any], content: str = "", ids: Sequence[str] = IDS) -> Message:
    calls = [tool_call(*call) for call in zip(ids, NAMES, map(dict, arguments), strict=False)]
    return said("assistant", content, tool_calls=calls)


def tool_variables(template: Template, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The variables through which templates take their tools."""
    variables: dict[str, Any] = {"tools": tools or None}
    if "functions" in template.variables and "tools" not in template.variables:
        functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, indent=4)
        variables |= {"functions": functions, "datetime": date.today().isoformat()}
    if "xml_tools" in template.variables and "tools" not in template.variables:
        variables["xml_tools"] = tools
    return variables


class Prober:
    """It gives None for whatever the template refuses; and for everything, once that has run too long."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        self.template = template
        self.variables = {"documents": None, **variables}  # given to every rendering
        self._has_overrun = False

    def render(
        self, messages: list[Message], more: Mapping[str, Any] | None = None, prompt: bool = True, tools: bool = False
    ) -> str | None:
        declared = [tool_declaration(tool) for tool in TOOLS] if tools else []
        given = {
            **self.variables,
            **tool_variables(self.template, declared),
            "add_generation_prompt": prompt,
            **(more or {}),
        }
        # Some templates for tools cannot do without a list of them.
        for variables in (given, given | {"tools": declared})[: 1 if tools else 2]:
            try:
                return (
                    None if self._has_overrun else self.template.render(deepcopy({**variables, "messages": messages}))
                )
            except TemplateRefusal as refusal:
                self._has_overrun = isinstance(refusal, TemplateOverrun)
        return None


def after_question(text: str | None) -> str:
    return (text or "").rpartition(QUESTION)[2]


def beyond(prompt: str, whole: str) -> str:
    """What the model writes: a conversation with its turn, less what the prompt for that turn already has."""
    shared = len(common_prefix(prompt, whole))
    cut = min([shared, *(tag.start() for tag in TAG.finditer(whole) if tag.start() < shared < tag.end())])
    return whole[cut:]
