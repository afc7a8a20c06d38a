"""The Lark grammar of a reply: its thinking, the envelope of its text, and its calls."""

from collections.abc import Mapping

from tokenloom.chat.formats import MOST_SPACE, SLOT, SPACES, CallFormat, Envelope
from tokenloom.chat.layout import LONGEST_ID, ReplyLayout
from tokenloom.grammar import charset, regex
from tokenloom.grammar.lark import Lark, literal
from tokenloom.grammar.regex import Regex

_DIGITS = charset.of("0123456789")
_ID_CHARACTERS = charset.union(_DIGITS, charset.of("_-"), ((ord("A"), ord("Z")), (ord("a"), ord("z"))))
_SLOTS = {
    "{id}": regex.repeat(regex.chars(_ID_CHARACTERS), 1, LONGEST_ID),
    "{index}": regex.repeat(regex.chars(_DIGITS), 1, 5),
}
_NEWLINES = regex.repeat(regex.text("\n"), 1, MOST_SPACE)
_SOME_TEXT = regex.repeat(regex.ANY_CHARACTER, 1)


class ReplyGrammar:
    """Each method gives the body of a grammar's first rule.

    Markers that may cut free text short are lazy lexemes: the lexer ends there, though the text could go on.
    """

    def __init__(self, lark: Lark, layout: ReplyLayout) -> None:
        self._lark = lark
        self._layout = layout
        self._newlines = f"{lark.lexeme(_NEWLINES)}?"

    def around(self, answer: str) -> str:
        """A reply whose text follows the rule `answer`."""
        for envelope in self._layout.envelopes[:1]:
            answer = f"{self._opening(envelope)} {answer}"
            if envelope.closing and envelope.before_end is not None:
                answer += f" {literal(envelope.closing + envelope.before_end)}?"
        return self._after_thinking(answer)

    def with_calls(self, arguments: Mapping[str, str]) -> str:
        """`arguments` has a rule for each tool: of its arguments, or of its raw input."""
        layout = self._layout
        shape = layout.calls
        assert shape is not None, "the layout has tools"
        lark = self._lark
        calls = self._calls(shape, arguments)
        starts = [calls] if shape.bare else []
        if shape.trigger and layout.prose and not layout.envelopes:
            starts.append(f"{lark.up_to(shape.trigger)} {calls}")
        elif shape.trigger:
            spaces = SPACES if shape.trigger == shape.trigger.lstrip() and not layout.envelopes else [""]
            starts.append(f"{lark.lazy(regex.one_of(space + shape.trigger for space in spaces))} {calls}")
        called = lark.rule(*starts)

        # Some models have an envelope in every reply, even with nothing to say. It then has an ending of its own.
        is_always_there = any(each.before_calls == "" and each.before_end for each in layout.envelopes)
        needs_envelope = is_always_there or layout.start.is_in_envelope
        leads_to_calls = any(each.before_calls is not None for each in layout.envelopes)
        ways = [] if needs_envelope and leads_to_calls else [called]
        for envelope in layout.envelopes[: 1 if layout.start.is_in_envelope else None]:
            if layout.prose or needs_envelope:
                ways += self._enveloped(envelope, called)
        if layout.prose and not layout.envelopes:
            ways.append(f"{lark.lexeme(_SOME_TEXT)}?")
        reply = self._after_thinking(lark.rule(*ways))
        skips = layout.start.thinking.skips if layout.start.thinking else []
        return lark.rule(reply, f"{lark.lazy(regex.one_of(skips))} {calls}") if skips else reply

    def _after_thinking(self, rest: str) -> str:
        thinking = self._layout.start.thinking
        if thinking is None:
            return rest
        lark = self._lark
        thought = lark.up_to(thinking.closing)
        if not thinking.opened:
            ways = [f"{lark.lazy(regex.one_of(thinking.openings))} {thought}"]
            ways += [lark.lazy(regex.one_of(thinking.refusals))] if thinking.refusals else []
            thought = lark.rule(*ways)
        spaced = f"{thought} {'' if thinking.is_message else self._newlines}"
        return f"{spaced} {rest}" if thinking.opened else f"({spaced})? {rest}"

    def _opening(self, envelope: Envelope) -> str:
        return "" if self._layout.start.is_in_envelope else literal(envelope.opening)

    def _enveloped(self, envelope: Envelope, called: str) -> list[str]:
        """The rest of a reply that goes on with this envelope; nothing if it cannot."""
        lark = self._lark
        prose = self._layout.prose
        sequels = [] if envelope.before_calls is None else [f"{literal(envelope.before_calls)} {called}"]
        if prose and envelope.before_end is not None:
            sequels.append(literal(envelope.before_end))
        answer = self._layout.envelopes[0]
        if prose and envelope is not answer:  # a remark, after which the answer may still come
            sequels += [f"{literal(envelope.before_calls or '')} {way}" for way in self._enveloped(answer, called)]
        bodies = [f"{lark.lexeme(_SOME_TEXT)}?"] if prose else []
        if envelope.closing and sequels:
            closed = lark.up_to(envelope.closing) if prose else literal(envelope.closing)
            bodies.append(f"{closed} {lark.rule(*sequels)}")
        return [f"{self._opening(envelope)} {lark.rule(*bodies)}"] if bodies else []

    def _calls(self, shape: CallFormat, arguments: Mapping[str, str]) -> str:
        """From after the trigger to the end of the turn."""
        lark = self._lark
        leads = regex.one_of(shape.spellings(shape.lead))
        has_more = shape.separator is not None and self._layout.many_calls
        first: list[str] = []
        later: list[str] = []
        last: list[str] = []  # calls with a raw input, whose grammar may swallow the closing text
        for tool in self._layout.tools:
            head = _filled(shape.spellings(shape.head), tool.name)
            # With no trigger, it is the first head that cuts free text short.
            opening = lark.lazy(regex.sequence(leads, head)) if shape.bare else lark.lexeme(head)
            if tool.grammar:
                before, after = shape.around_raw_input(tool.name)
                last.append(f"{opening} {literal(before)} {arguments[tool.name]} ({literal(after)} {self._newlines})?")
                continue
            rest = f"{arguments[tool.name]} {lark.lexeme(_filled(shape.spellings(shape.tail), tool.name))}"
            first.append(f"{opening} {rest}")
            later.append(f"{lark.lexeme(head)} {rest}" if shape.bare and has_more else first[-1])

        ways = last
        if first:
            separator = (shape.separator or "").lstrip()
            closing = shape.closing.strip()
            # Templates differ in the newlines between calls and after them, so a model may write some or none.
            is_spaced = not closing or (shape.separator or "")[:1].isspace() or shape.closing[0].isspace()
            space = self._newlines if is_spaced else ""
            more = f"({literal(separator)} {lark.rule(*later)} {space})*" if has_more else ""
            ending = literal(closing) + (f" {self._newlines}" if closing and shape.closing[-1].isspace() else "")
            ways = [f"{lark.rule(*first)} {space} {more} {ending}", *last]
        return lark.rule(f"{'' if shape.bare else lark.lexeme(leads)} {lark.rule(*ways)}")


def _filled(spellings: list[str], name: str) -> Regex:
    def parts(text: str) -> list[Regex]:
        return [_SLOTS.get(part) or regex.text(part) for part in SLOT.split(text.replace("{name}", name))]

    return regex.either(*(regex.sequence(*parts(text)) for text in spellings))
