"""The turns that a template shows its model writing."""

import json
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tokenloom.chat import probe
from tokenloom.chat.families import FALLBACK
from tokenloom.chat.formats import CallFormat
from tokenloom.chat.history import HistoryTraits, adapt
from tokenloom.chat.layout import ReplyLayout
from tokenloom.chat.messages import Message
from tokenloom.chat.parser import ReplyParser
from tokenloom.chat.probe import Prober, after_question, beyond, calling, said
from tokenloom.chat.reply_grammar import ReplyGrammar
from tokenloom.events import CallPiece
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.schema import read_schema

_CALLS = list(zip(probe.NAMES, (probe.ARGUMENTS, probe.RICH_ARGUMENTS), strict=True))


@dataclass(frozen=True)
class Turns:
    """Each is what follows the prompt, with the end token and anything after it. It is empty if it cannot be had."""

    prompt: str  # from after the question
    answer: str
    past_answer: str  # the same before another question, which some templates need to show its end
    thought: str  # and the answer after it
    thought_before_call: str  # some templates show no other
    one_call: str
    two_calls: str
    rich_call: str  # one that has a list


def sample_turns(prober: Prober, tool_prober: Prober, form: HistoryTraits) -> Turns:
    question = said("user", probe.QUESTION)

    def rendered(messages: list[Message], tools: bool) -> str:
        adapted = adapt([question, *messages], form, FALLBACK.calls)
        return after_question((tool_prober if tools else prober).render(adapted, prompt=not messages, tools=tools))

    def turn(needle: str, *messages: Message) -> str:
        tools = "tool_calls" in messages[0]
        text = beyond(rendered([], tools), rendered(list(messages), tools))
        return text if needle in text and (form.writes_calls or not tools) else ""

    answer = said("assistant", probe.ANSWER)
    return Turns(
        prompt=rendered([], tools=False),
        answer=turn(probe.ANSWER, answer),
        past_answer=turn(probe.ANSWER, answer, said("user", probe.NEXT_QUESTION)),
        thought=turn(probe.THOUGHT, {**answer, "reasoning_content": probe.THOUGHT}),
        thought_before_call=turn(probe.THOUGHT, {**calling(probe.ARGUMENTS), "reasoning_content": probe.THOUGHT}),
        one_call=turn(probe.TEXT, calling(probe.ARGUMENTS)),
        two_calls=turn(probe.NAMES[1], calling(probe.ARGUMENTS, probe.RICH_ARGUMENTS)),
        rich_call=turn(probe.TEXT, calling(probe.RICH_ARGUMENTS)),
    )


def writes_calls_as(turns: Turns, shape: CallFormat) -> bool:
    """Plays the template's own calls through the real grammar and parser of a format."""
    has_two = bool(turns.two_calls) and shape.separator is not None
    text = turns.two_calls if has_two else turns.one_call
    expected = _CALLS if has_two else _CALLS[:1]
    schemas = {tool.name: read_schema(tool.parameters, False, "", only_objects=True).root for tool in probe.TOOLS}
    layout = ReplyLayout(calls=shape, tools=probe.TOOLS, prose=False, must_call=True, schemas=schemas)
    start = min(
        (place for marker in (*layout.bare_starts, shape.trigger) if marker and (place := text.find(marker)) >= 0),
        default=None,
    )
    if start is None:
        return False

    lark = Lark(Budget(100_000))
    rules = shape.arguments.rules(lark, any_order=True)
    source = lark.text(ReplyGrammar(lark, layout).with_calls({name: rules(schema) for name, schema in schemas.items()}))
    matcher = LLMatcher(_BYTES, json.dumps({"grammars": [{"lark_grammar": source}]}), log_level=0)
    data = text[start:].encode()
    for length in range(matcher.validate_tokens(list(data)), 0, -1):
        if matcher.validate_tokens([*data[:length], _Bytes.eos_token_id]) > length:
            pieces = ReplyParser(0, layout).push(data[:length].decode(), last=True)
            calls = [piece.name or piece.arguments for piece in pieces if isinstance(piece, CallPiece)]
            return calls == [part for name, arguments in expected for part in (name, json.dumps(arguments))]
    return False


class _Bytes:
    """A vocabulary of single bytes, as llguidance takes one."""

    eos_token_id = 256
    bos_token_id = None
    special_token_ids = (eos_token_id,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


_BYTES = LLTokenizer(TokenizerWrapper(_Bytes()))
