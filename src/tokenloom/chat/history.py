"""Adapts a conversation to what a template can take. Each change is local, so earlier turns render as they did."""

import enum
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenloom.chat.formats import CallFormat, fill
from tokenloom.chat.messages import Message

_ACKNOWLEDGEMENT = "Done."
_NO_RESULT = "No result came."
_NO_QUESTION = "Begin."


class Prose(enum.Enum):
    """Where the text of a turn with calls has to go, if the template is not to drop it."""

    AS_IT_IS = enum.auto()
    IN_THE_THINKING = enum.auto()
    WITH_CALLS_WRITTEN = enum.auto()
    IN_THE_RESULT = enum.auto()


@dataclass(frozen=True)
class HistoryTraits:
    """What a template needs. The defaults describe one that takes everything."""

    wants_parts: bool = False  # content as a list
    wants_null_content: bool = False  # beside calls
    wants_arguments_as_text: bool = False
    wants_short_ids: bool = False
    wants_alternation: bool = False
    takes_system: bool = True
    takes_several_systems: bool = True
    takes_late_system: bool = True
    keeps_system_after_results: bool = True
    takes_answer_first: bool = True
    takes_empty_answer: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    takes_parallel_calls: bool = True
    takes_user_after_results: bool = True
    takes_stray_results: bool = True
    prose: Prose = Prose.AS_IT_IS
    empty_thought: str = ""  # it begins each turn whose calls we write


def adapt(messages: list[Message], traits: HistoryTraits, calls: CallFormat, after_results: str = "") -> list[Message]:
    """The messages are not changed. `after_results` is added to results that have to become a user's message."""
    messages = _with_systems_placed(_with_calls_identified(messages, traits, calls), traits)
    if not traits.takes_stray_results:
        messages = without_strays(messages)
    if not traits.takes_empty_answer:
        messages = [m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m]
    if traits.wants_alternation:
        messages = _alternating(messages)
    messages = [each for turn in _turns(messages) for each in _adapted_turn(turn, traits, calls, after_results)]
    messages = list(_with_gaps_filled(messages, traits))
    if traits.wants_alternation:
        messages = _alternating(messages)
    return [_spelled(message, traits) for message in messages]


def mended(messages: list[Message]) -> list[Message]:
    """Every call has a result after it, and every result has a call before it."""
    found: list[Message] = []
    for first, *results in _turns(without_strays(messages)):
        calls = first.get("tool_calls", [])
        answered = {result.get("tool_call_id") for result in results}
        unanswered = [call for call in calls if call["id"] not in answered][: len(calls) - len(results)]
        found += [first, *results]
        found += [{"role": "tool", "tool_call_id": call["id"], "content": _NO_RESULT} for call in unanswered]
    return found


def without_strays(messages: list[Message]) -> list[Message]:
    """A result that has no call becomes a user's message."""
    found: list[Message] = []
    for turn in _turns(messages):
        num_kept = 0 if turn[0]["role"] == "tool" else 1 + len(turn[0].get("tool_calls", ()))
        found += turn[:num_kept] + ([_results_as_text(turn[num_kept:])] if turn[num_kept:] else [])
    return found


def _turns(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the tools' results that follow it."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _with_calls_identified(messages: list[Message], traits: HistoryTraits, calls: CallFormat) -> list[Message]:
    """Gives each call an id that the template takes, and each result its call's id and name."""
    found = []
    latest: dict[str | None, dict[str, Any]] = {}  # by the id that the client gave it
    unanswered: Iterator[dict[str, Any]] = iter(())
    numbers = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            own = [{**call, "id": _id_for(call, next(numbers), traits, calls)} for call in message["tool_calls"]]
            latest |= {given["id"]: call for given, call in zip(message["tool_calls"], own, strict=True)}
            unanswered = iter(own)
            message = {**message, "tool_calls": own}
        elif message["role"] == "tool":
            in_order = next(unanswered, None)
            call = latest.get(message["tool_call_id"]) if "tool_call_id" in message else in_order
            if call is not None:
                message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        found.append(message)
    return found


def _id_for(call: dict[str, Any], number: int, traits: HistoryTraits, calls: CallFormat) -> str:
    given: str = call["id"]
    if calls.own_id:
        return fill(calls.own_id, call["function"]["name"], number)
    if traits.wants_short_ids and not (len(given) == 9 and given.isalnum()):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _with_systems_placed(messages: list[Message], traits: HistoryTraits) -> list[Message]:
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if not (traits.takes_late_system and traits.takes_system):
        rest = _without_systems(rest)
    if len(leading) > 1 and not (traits.takes_several_systems and traits.takes_system):
        leading = [_joined(leading)]
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if leading and not (traits.takes_system and (users or traits.keeps_system_after_results)):
        if users[:1] == [0]:
            return [_joined([*leading, rest[0]]), *rest[1:]]
        return [{**_joined(leading), "role": "user"}, *rest]
    if leading and users and rest[-1]["role"] != "user" and not traits.keeps_system_after_results:
        last = users[-1]  # where such a template put it a turn ago
        return [*rest[:last], _joined([*leading, rest[last]]), *rest[last + 1 :]]
    return leading + rest


def _without_systems(messages: list[Message]) -> list[Message]:
    """Each joins the user's message or the result before it. Moving it to the top would lose the cached prompt."""
    runs: list[list[Message]] = []
    for message in messages:
        if message["role"] != "system":
            runs.append([message])
        elif runs[-1][0]["role"] == "assistant":
            runs.append([{**message, "role": "user"}])
        else:
            runs[-1].append(message)
    return [{**run[0], "content": _joined(run)["content"]} if len(run) > 1 else run[0] for run in runs]


def _adapted_turn(turn: list[Message], traits: HistoryTraits, calls: CallFormat, after_results: str) -> list[Message]:
    first, *results = turn
    if first["role"] == "tool":
        return turn if traits.writes_results else [_results_as_text(turn, after_results)]
    places = {call["id"]: place for place, call in enumerate(first.get("tool_calls", ()))}
    # Most templates write no ids, so only the order tells the model which result is whose.
    results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
    prose = traits.prose if "tool_calls" in first and first["content"] else Prose.AS_IT_IS
    if "tool_calls" in first and (not traits.writes_calls or prose is Prose.WITH_CALLS_WRITTEN):
        written = calls.write([call["function"] for call in first["tool_calls"]])
        first = {key: value for key, value in first.items() if key != "tool_calls"}
        first["content"] = traits.empty_thought + f"{first['content']}\n{written}".lstrip()
    elif prose is Prose.IN_THE_THINKING:
        thought = "\n\n".join(filter(None, (first.get("reasoning_content"), first["content"])))
        first = {**first, "content": "", "reasoning_content": thought}
    elif prose is Prose.IN_THE_RESULT and results:
        results[0] = {**results[0], "content": f"(You said: {first['content']})\n{results[0]['content']}"}
        first = {**first, "content": ""}

    if results and not traits.writes_results:
        return [first, _results_as_text(results, after_results)]
    if len(first.get("tool_calls", ())) > 1 and not traits.takes_parallel_calls:
        return _one_call_at_a_time(first, results)
    return [first, *results]


def _one_call_at_a_time(message: Message, results: list[Message]) -> list[Message]:
    by_id: dict[str | None, list[Message]] = {}
    for result in results:
        by_id.setdefault(result.get("tool_call_id"), []).append(result)
    found = []
    for call in message["tool_calls"]:
        found += [{**message, "tool_calls": [call]}, *by_id.pop(call["id"], [])]
        message = {"role": "assistant", "content": ""}
    return found + [result for strays in by_id.values() for result in strays]


def _results_as_text(results: list[Message], after: str = "") -> Message:
    lines = (f"Result of {result.get('name', 'the function')}: {result['content']}" for result in results)
    return {"role": "user", "content": "\n".join(lines) + after}


def _with_gaps_filled(messages: list[Message], traits: HistoryTraits) -> Iterator[Message]:
    before = "system"
    has_question = False
    for message in messages:
        role = message["role"]
        if role == "assistant" and not has_question and not traits.takes_answer_first:
            yield {"role": "user", "content": _NO_QUESTION}
        elif role == "user" and before == "tool" and not traits.takes_user_after_results:
            yield {"role": "assistant", "content": _ACKNOWLEDGEMENT}
        yield message
        before = role
        has_question = has_question or role != "system"


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbouring messages of one role."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last is not None and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _joined(messages: list[Message]) -> Message:
    return {**messages[-1], "content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _spelled(message: Message, traits: HistoryTraits) -> Message:
    message = dict(message)
    if thought := message.get("reasoning_content"):
        message |= {"thinking": thought, "reasoning": thought}
    if "tool_calls" in message and traits.wants_arguments_as_text:
        message["tool_calls"] = [
            {
                **call,
                "function": {
                    **call["function"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in message["tool_calls"]
        ]
    if "tool_calls" in message and traits.wants_null_content:
        message["content"] = message["content"] or None
    elif traits.wants_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message
