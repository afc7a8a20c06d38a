"""Finds a template's traits: for each, the least change with which it renders a conversation and loses none of it."""

import json
import re
from dataclasses import replace
from typing import Any

from tokenloom.chat import probe
from tokenloom.chat.families import FALLBACK
from tokenloom.chat.formats import ReplyFormat, Thinking
from tokenloom.chat.history import HistoryTraits, Prose, adapt
from tokenloom.chat.messages import Message
from tokenloom.chat.probe import ARGUMENTS, IDS, Prober, calling, said

_SYSTEM = said("system", "Zqsystem")
_LATE_SYSTEM = said("system", "Zqlate")
_QUESTION = said("user", probe.QUESTION)
_ANSWER = said("assistant", probe.ANSWER)
_NEXT_QUESTION = said("user", probe.NEXT_QUESTION)
_CALL = calling(ARGUMENTS)
_RESULT = said("tool", "Zqresult", tool_call_id=IDS[0])
_LOOP = [_QUESTION, _CALL, _RESULT]
_LONG_ID = "call_0123456789abcdef"


def find_message_form(prober: Prober) -> HistoryTraits:
    """The traits that have to be known before the template can be made to show a call."""
    trial = _Trial(prober, FALLBACK, HistoryTraits())
    trial.choose([_QUESTION, _ANSWER, _NEXT_QUESTION], {"wants_parts": True}, {})
    forms: list[dict[str, Any]] = [
        {"wants_arguments_as_text": text, "wants_null_content": null}
        for null in (False, True)
        for text in (False, True)
    ]
    texts = [trial.render([_QUESTION, _CALL], form, prompt=False) or "" for form in forms]
    usable = [(form, text) for form, text in zip(forms, texts, strict=True) if probe.TEXT in probe.after_question(text)]
    if not usable:
        return replace(trial.traits, writes_calls=False)
    # A template that prints an object as it is expects JSON's text, and would otherwise show Python's.
    form, _ = min(usable, key=lambda each: str(ARGUMENTS) in each[1])
    return replace(trial.traits, **form)


def find_traits(prober: Prober, form: HistoryTraits, reply: ReplyFormat, uses_tools: bool) -> HistoryTraits:
    """Without `uses_tools`, calls and results are always written out as plain messages."""
    trial = _Trial(prober, reply, form)
    trial.choose([_SYSTEM, _QUESTION], {"takes_system": False})
    trial.choose([_SYSTEM, _LATE_SYSTEM, _QUESTION], {"takes_several_systems": False})
    trial.choose(
        [_QUESTION, _NEXT_QUESTION, _ANSWER, said("assistant", "Zqmore"), _QUESTION], {"wants_alternation": True}
    )
    trial.choose([_SYSTEM, _ANSWER, _QUESTION], {"takes_answer_first": False})
    trial.choose([_QUESTION, said("assistant", ""), _NEXT_QUESTION], {"takes_empty_answer": False})
    for late in ([_LATE_SYSTEM, _NEXT_QUESTION], [_NEXT_QUESTION, _LATE_SYSTEM]):
        messages = [_SYSTEM, _QUESTION, _ANSWER, *late]
        if not trial.keeps(messages) or "Zqlate" not in (trial.render(messages) or "").partition(probe.ANSWER)[2]:
            trial.traits = replace(trial.traits, takes_late_system=False)
    if not uses_tools:
        return replace(trial.traits, writes_calls=False, writes_results=False)

    trial.choose(_LOOP, {"writes_results": False}, {"writes_results": False, "writes_calls": False})
    trial.choose(
        [_QUESTION, calling(ARGUMENTS, ids=[_LONG_ID]), {**_RESULT, "tool_call_id": _LONG_ID}],
        {"wants_short_ids": True},
    )
    trial.choose([_SYSTEM, *_LOOP], {"keeps_system_after_results": False})
    trial.choose([*_LOOP, _NEXT_QUESTION], {"takes_user_after_results": False})
    trial.choose([_QUESTION, _ANSWER, _RESULT], {"takes_stray_results": False})
    other = said("tool", "Zqoutcome", tool_call_id=IDS[1])
    trial.choose(
        [_QUESTION, calling(ARGUMENTS, {probe.TEXT_KEY: "Zqmore"}), _RESULT, other], {"takes_parallel_calls": False}
    )
    places = [Prose.AS_IT_IS, Prose.IN_THE_THINKING if reply.envelopes else Prose.WITH_CALLS_WRITTEN]
    prose = next((place for place in places if _keeps_prose(trial, place)), Prose.IN_THE_RESULT)
    trial.traits = replace(trial.traits, prose=prose)
    return trial.traits


def _keeps_prose(trial: "_Trial", place: Prose) -> bool:
    """Both while the turn goes on and afterwards. Some templates put it after the results, and end the turn there."""
    loop = [_QUESTION, {**calling(ARGUMENTS, content="Zqprose"), "reasoning_content": "Hm."}, _RESULT]
    change = {"prose": place}
    comes_first = "Zqprose" in (trial.render(loop, change) or "").partition(_RESULT["content"])[0]
    return comes_first and trial.keeps(loop, change) and trial.keeps([*loop, _ANSWER, _NEXT_QUESTION], change)


def find_empty_thought(prober: Prober, thinking: Thinking, off: dict[str, Any]) -> str:
    """What a template puts before a past answer only when thinking is off, since otherwise the client would send it.

    A model that is shown its own call with no thought before it, not even an empty one, tends to make the call again.
    """
    pattern = rf"{re.escape(thinking.opening)}\s*{re.escape(thinking.closing)}\s*(?={probe.ANSWER})"
    if_on, if_off = (
        re.search(pattern, prober.render([_QUESTION, _ANSWER, _NEXT_QUESTION], each) or "") for each in ({}, off)
    )
    return if_off[0] if if_off and not if_on else ""


class _Trial:
    def __init__(self, prober: Prober, reply: ReplyFormat, traits: HistoryTraits) -> None:
        self.traits = traits
        self._prober = prober
        self._reply = reply

    def choose(self, messages: list[Message], *changes: dict[str, Any]) -> None:
        """Makes no change if none is needed; otherwise the first that helps, or else the last."""
        change = next((each for each in ({}, *changes) if self.keeps(messages, each)), changes[-1])
        self.traits = replace(self.traits, **change)

    def keeps(self, messages: list[Message], change: dict[str, Any] | None = None) -> bool:
        text = self.render(messages, change)
        return text is not None and all(word in text for word in probe.MADE_UP.findall(json.dumps(messages)))

    def render(self, messages: list[Message], change: dict[str, Any] | None = None, prompt: bool = True) -> str | None:
        adapted = adapt(messages, replace(self.traits, **(change or {})), self._reply.calls)
        return self._prober.render(adapted, prompt=prompt, tools=any("tool_calls" in message for message in messages))
