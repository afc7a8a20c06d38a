"""Works out a reply format from the turns that a template renders, for a family that we do not know by name."""

import re
from collections.abc import Collection
from dataclasses import replace

from tokenloom.chat import probe
from tokenloom.chat.arguments import ArgumentSyntax, Keywords, Literal, Nested, Tagged
from tokenloom.chat.arguments.tagged import KINDS
from tokenloom.chat.formats import SLOT, CallFormat, Envelope, Thinking, common_prefix
from tokenloom.chat.probe import ANSWER, NUMBER, NUMBER_KEY, TAG, TEXT, TEXT_KEY, THOUGHT
from tokenloom.chat.turns import Turns
from tokenloom.grammar.notation import Notation

_OBJECT = re.compile(
    rf"""\{{(?P<line>\s*)(?P<key_quote>["']?){TEXT_KEY}(?P=key_quote)(?P<colon>: ?)(?P<quote>\S+?){TEXT}(?P=quote)"""
    rf"""(?P<comma>,\s*)(?P=key_quote){NUMBER_KEY}(?P=key_quote): ?{NUMBER}(?:,[^{{}}]*)?\s*\}}"""
)
_KEYWORDS = re.compile(rf"""(?<=\(){TEXT_KEY}=["']{TEXT}["'], ?{NUMBER_KEY}={NUMBER}[^()]*(?=\))""")
_TRIGGER = re.compile(r"\[[A-Z_]+\]|[^{\[\n>]*>|[^{\[]*")
_ID_FIELD = re.compile(r', ?"\w+": ?"\{id\}"')
_CONTEXT = 4  # characters on each side of a number, which show that two numbers have the same place


def derive_thinking(turns: Turns, envelope: Envelope | None) -> Thinking | None:
    """From what stands on each side of a past thought. If nothing stands before it, the prompt has opened it."""
    before, found, after = (turns.thought or turns.thought_before_call).partition(THOUGHT)
    if turns.thought:
        between = after.partition(ANSWER)[0].removesuffix(envelope.opening if envelope else "")
    else:
        between = "".join(TAG.findall(after)[:1])
    opening = before.strip("\n") or _last_marker(turns.prompt)
    closing = between.strip()
    if not found or not opening.strip() or not closing:
        return None
    return Thinking(opening, closing, is_message=turns.prompt.rstrip().endswith(_last_marker(closing)))


def with_own_spacing(thinking: Thinking, turns: Turns, prompt_if_off: str) -> Thinking:
    """With the newlines around the closing that the template writes."""
    closing = re.escape(thinking.closing)
    if found := re.search(rf"{THOUGHT}(\n?)\n*{closing}(\n{{0,2}})", turns.thought or turns.thought_before_call):
        return replace(thinking, before_closing=found[1], after_closing=found[2])
    if found := re.search(rf"{closing}(\n{{1,2}})$", prompt_if_off):
        return replace(thinking, after_closing=found[1])
    return thinking


def derive_envelope(turns: Turns, ends: Collection[str]) -> Envelope | None:
    """What a template puts around every answer, whether or not there was thinking before it."""
    before, _, after = turns.answer.partition(ANSWER)
    closing = _before_the_end(after, ends).strip()
    if turns.thought:
        between = turns.thought.partition(THOUGHT)[2].partition(ANSWER)[0]
        before = _common_suffix(before, between)
        if before.strip() == between.strip():  # that is the closing of an empty thought, which may hold an opening
            tags = TAG.findall(before)
            before = tags[-1] if len(tags) > 1 and closing else ""
    elif tags := TAG.findall(before):
        before = tags[-1] if closing and before.endswith(tags[-1]) else ""
    if not before and _are_a_pair(_last_marker(turns.prompt), closing):  # the prompt opens it
        before = _last_marker(turns.prompt)
    return Envelope(before, closing) if TAG.search(before) else None


def leading_to_calls(envelope: Envelope, thinking: Thinking | None, turns: Turns) -> Envelope:
    """With the way from it to the calls. Where thinking is a message of its own, so is the text, and it ends alike."""
    if thinking is not None and thinking.is_message and not envelope.closing:
        return replace(envelope, closing=thinking.closing, before_end=None, before_calls="")
    if thinking is not None and thinking.is_message and thinking.closing.startswith(envelope.closing):
        return replace(envelope, before_calls=thinking.closing.removeprefix(envelope.closing))
    return replace(envelope, before_calls="") if envelope.opening + envelope.closing in turns.one_call else envelope


def derive_ends(turns: Turns, tokens: Collection[str], known: Collection[str]) -> list[str]:
    """Those of these tokens that end an answer, and a call."""
    inside_a_turn = turns.thought.partition(THOUGHT)[2].partition(ANSWER)[0]
    tokens = [token for token in tokens if token not in inside_a_turn]
    found = _in_order(tokens, turns.past_answer.partition(ANSWER)[2].partition(probe.NEXT_QUESTION)[0])
    before, _, after = turns.answer.partition(ANSWER)
    may_not_end = len(found) > 1 and found[0] not in known and found[1] in after
    closes_an_envelope = may_not_end and _are_a_pair(_last_marker(before or turns.prompt), found[0])
    ends = found[1:2] if closes_an_envelope else found[:1]
    after_call = turns.one_call.partition(TEXT)[2].rstrip()
    if _in_order([*known, *ends], after) and not _in_order([*known, *ends], after_call):
        ends += [token for token in tokens if after_call.endswith(token)]
    return ends


def derive_calls(
    turns: Turns, thinking: Thinking | None, envelope: Envelope | None, ends: Collection[str]
) -> CallFormat | None:
    """A guess, which has to be checked against the template's own calls."""
    preludes = [_last_marker(turns.prompt), thinking.closing if thinking else ""]
    if envelope is not None and envelope.before_calls is not None:
        preludes.append(envelope.closing + envelope.before_calls)
    one = _calls_alone(turns.one_call, preludes, ends)
    found = _syntax(one, turns.rich_call)
    if found is None:
        return None
    syntax, start, end = found
    first = one[:start]
    two = _calls_alone(turns.two_calls, preludes, ends)
    between = None
    if two and (spans := _syntax(two, turns.rich_call)) and (second := two.find(TEXT_KEY, spans[2])) >= 0:
        first, between = _with_indexes(first, two[spans[2] : second - (one.index(TEXT_KEY) - start)])
    # Some templates go on to open the next message.
    last = _before_the_end(one[end:], [tag for tag in TAG.findall(turns.prompt) if tag not in (between or "")])
    shape = _split_up(first, between, last, syntax)
    return shape and _with_a_trigger(shape, [each.opening for each in (thinking, envelope) if each is not None])


def _split_up(first: str, between: str | None, last: str, syntax: ArgumentSyntax) -> CallFormat | None:
    """From the texts before, between and after two calls' arguments. All that comes before the head is the lead."""
    slot = SLOT.search(first)
    if slot is None:
        return None
    head = first[slot.start() :]
    tail = last.rstrip()
    separator = None
    if between is not None and between.endswith(head):
        between = between.removesuffix(head)
        tail = _at_a_boundary(common_prefix(between, last), last).rstrip()
        separator = between.removeprefix(tail)
    without_id = _ID_FIELD.sub("", tail)  # the server gives ids, so the model may never have learnt to
    return CallFormat(
        trigger="",
        lead=first[: slot.start()],
        head=head,
        arguments=syntax,
        tail=tail,
        separator=separator,
        closing=last.removeprefix(tail),
        also=((tail, without_id),) if without_id != tail else (),
    )


def _with_a_trigger(shape: CallFormat, other_openings: list[str]) -> CallFormat:
    """The start of the lead, if only calls begin so. Otherwise they are bare."""
    found = _TRIGGER.match(shape.lead)
    trigger = found[0].rstrip("\n") if found else ""
    if trigger.strip() and not any(other.startswith(trigger) for other in other_openings):
        return replace(shape, trigger=trigger, lead=shape.lead.removeprefix(trigger))
    if shape.separator is not None and not shape.separator.endswith(shape.lead):  # such as the [ of a list
        return replace(shape, bare=True)
    separator = shape.separator and shape.separator.removesuffix(shape.lead)
    return replace(shape, bare=True, lead="", head=shape.lead + shape.head, separator=separator)


def _calls_alone(turn: str, preludes: list[str], ends: Collection[str]) -> str:
    """Without the markers before them or the end token after, and with slots for what differs among calls."""
    before, name, after = turn.partition(probe.NAMES[0])
    for marker in preludes:
        if TAG.search(marker):
            before = before.rpartition(marker)[2]
    text = before.lstrip("\n") + name + _before_the_end(after, ends)
    text = re.sub("|".join(probe.NAMES), "{name}", text)
    return re.sub("|".join(probe.IDS), "{id}", text)


def _syntax(text: str, rich_call: str) -> tuple[ArgumentSyntax, int, int] | None:
    """How the first call's arguments are written, and where they begin and end."""
    if found := _OBJECT.search(text):
        if found["quote"] not in "\"'":
            notation = Notation(found["comma"], found["colon"], is_python=True, quote=found["quote"])
        elif found["line"]:
            notation = Notation(is_loose=True, has_lines=True)
        else:
            notation = Notation(found["comma"], found["colon"], is_python=found["quote"] == "'")
        return Literal(notation), *found.span()
    if found := _KEYWORDS.search(text):
        return Keywords(), *found.span()
    parts = re.match(rf"(.*?){TEXT_KEY}(.*?){TEXT}(.*?){NUMBER_KEY}(.*?){NUMBER}(.*)", text, re.DOTALL)
    return parts and _tags(parts, rich_call)


def _tags(parts: re.Match[str], rich_call: str) -> tuple[ArgumentSyntax, int, int] | None:
    """`parts` are the five texts around the keys and values of two arguments."""
    before, after_text_key, middle, after_number_key, after = parts.groups()
    if nested := re.fullmatch(rf"(.+)</{TEXT_KEY}>\1<", middle):
        return Nested(nested[1]), parts.end(1) - len(nested[1]) - 1, parts.start(5) + len(middle) - 1
    middle = middle.replace(TEXT_KEY, "{name}")
    after_value = _at_a_boundary(common_prefix(middle, after.replace(NUMBER_KEY, "{name}")), middle)
    rest = middle[len(after_value) :]
    before_key = _common_suffix(before, rest)
    if not after_value.strip() or not before_key:
        return None
    typed: tuple[tuple[str, str], ...] = ()
    if after_text_key != after_number_key:
        kinds = (kind for kind in KINDS if kind != "string")
        typed = (("string", after_text_key), *((kind, after_number_key.replace("number", kind)) for kind in kinds))
    notation = Notation(is_python="'Zqitem'" in rich_call, is_loose='"Zqitem","' in rich_call)
    syntax = Tagged(before_key, after_number_key, after_value, typed, rest.removesuffix(before_key), notation)
    return syntax, parts.end(1) - len(before_key), parts.start(5) + len(after_value.replace("{name}", NUMBER_KEY))


def _with_indexes(first: str, between: str) -> tuple[str, str]:
    """Puts a slot where the second call's head has a number that is one more than the first's."""
    for number in reversed(list(re.finditer(r"\b[12]\b", between))):
        left, right = between[: number.start()], between[number.end() :]
        earlier = f"{left[-_CONTEXT:]}{int(number[0]) - 1}{right[:_CONTEXT]}"
        if earlier in first:
            first = first.replace(earlier, f"{left[-_CONTEXT:]}{{index}}{right[:_CONTEXT]}")
            between = f"{left}{{index}}{right}"
    return first, between


def _at_a_boundary(prefix: str, text: str) -> str:
    """A prefix of the text, less any tag that it ends inside."""
    opening = prefix.rfind("<")
    return prefix[:opening] if opening > prefix.rfind(">") and text != prefix else prefix


def _common_suffix(first: str, second: str) -> str:
    """It does not begin inside a tag."""
    suffix = common_prefix(first[::-1], second[::-1])[::-1]
    start = len(first) - len(suffix)
    return first[max([start, *(tag.end() for tag in TAG.finditer(first) if tag.start() < start < tag.end())]) :]


def _are_a_pair(opening: str, closing: str) -> bool:
    """Such as <|START_TEXT|> and <|END_TEXT|>, or <text> and </text>."""
    names = [re.sub("start|begin|end|/", "", text.lower()) for text in (opening, closing)]
    return bool(TAG.fullmatch(opening)) and opening != closing and names[0] == names[1]


def _last_marker(text: str) -> str:
    """The tag that a text ends with, or else its last line."""
    text = text.rstrip()
    return next((tag[0] for tag in TAG.finditer(text) if tag.end() == len(text)), text.rpartition("\n")[2])


def _before_the_end(text: str, ends: Collection[str]) -> str:
    return text[: min((text.index(end) for end in ends if end in text), default=len(text))]


def _in_order(tokens: Collection[str], text: str) -> list[str]:
    """Those that the text has."""
    return sorted((token for token in tokens if token in text), key=lambda token: (text.index(token), -len(token)))
