"""Finds how a model converses, from its chat template."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tokenloom.chat import derive, probe
from tokenloom.chat.families import FALLBACK, FAMILIES, THINKING
from tokenloom.chat.formats import ReplyFormat, Thinking
from tokenloom.chat.history import HistoryTraits, adapt
from tokenloom.chat.history_probes import find_empty_thought, find_message_form, find_traits
from tokenloom.chat.probe import Prober, said
from tokenloom.chat.switches import Switches, find_switches
from tokenloom.chat.template import Template
from tokenloom.chat.turns import Turns, sample_turns, writes_calls_as
from tokenloom.text.tokenizer_file import ReplyTokens, TokenizerFile

DERIVED = "derived"


@dataclass(frozen=True)
class TemplateUse:
    """A template, and what it needs of a conversation."""

    template: Template
    traits: HistoryTraits


@dataclass(frozen=True)
class ChatFormat:
    """It is found before the tokenizer is made, since it decides which tokens are text and which end an answer."""

    without_tools: TemplateUse
    with_tools: TemplateUse  # most models have only the one template
    lists_tools: bool  # if the template does not, we describe them in the system message
    reply: ReplyFormat
    switches: Switches

    @property
    def tokens(self) -> ReplyTokens:
        return ReplyTokens(self.reply.markers, self.reply.end_tokens)

    def describe(self) -> dict[str, str | None]:
        """For the log and for `/props`."""
        thinking = self.reply.thinking
        return {
            "tool_format": self.reply.name,
            "tool_call_example": self.reply.calls.write([{"name": "NAME", "arguments": {"KEY": "VALUE"}}]),
            "thinking_format": f"{thinking.opening}...{thinking.closing}" if thinking else None,
        }


def detect_chat_format(
    templates: Mapping[str, Template], file: TokenizerFile, tools: str = "auto", thinking: str = "auto"
) -> ChatFormat:
    """`tools` and `thinking` name a format, or are "auto" to take it from the template."""
    prober = Prober(templates["default"], file.named_tokens)
    tool_prober = Prober(templates["tool_use"], file.named_tokens) if "tool_use" in templates else prober
    form = find_message_form(tool_prober)
    question = adapt([said("user", probe.QUESTION)], form, FALLBACK.calls)
    switches = find_switches(prober, question)
    prompt_if_off = prober.render(question, switches.off) or ""
    for each in (prober, tool_prober):
        each.variables |= switches.on
    turns = sample_turns(prober, tool_prober, form)
    listing = tool_prober.render(question, tools=True) or ""
    lists_tools = probe.DESCRIPTION in listing

    reply = FAMILIES.get(tools) or _known_family(turns, listing if lists_tools else "")
    reply = _completed(reply, turns, file, prober.template.source)
    if thinking != "auto":
        reply = replace(reply, thinking=THINKING.get(thinking))
    if reply.thinking is not None:
        reply = replace(reply, thinking=derive.with_own_spacing(reply.thinking, turns, prompt_if_off))

    uses_tools = reply.name != FALLBACK.name
    traits = find_traits(tool_prober, form, reply, uses_tools)
    if reply.thinking is not None and not traits.writes_calls:
        traits = replace(traits, empty_thought=find_empty_thought(tool_prober, reply.thinking, switches.off))
    with_tools = TemplateUse(tool_prober.template, traits)
    without_tools = with_tools
    if tool_prober is not prober:
        without_tools = TemplateUse(prober.template, find_traits(prober, find_message_form(prober), reply, uses_tools))
    return ChatFormat(without_tools, with_tools, lists_tools and uses_tools, reply, switches)


def _known_family(turns: Turns, listing: str) -> ReplyFormat | None:
    """By the calls that the template writes; or, if it writes none, by how it asks for them."""
    families = [family for family in FAMILIES.values() if family is not FALLBACK]
    if not turns.one_call:
        return next((family for family in families if any(text in listing for text in family.signatures)), None)
    for family in families:
        envelopes = [each for each in family.envelopes[:1] if not each.is_optional]
        is_enveloped = all(each.opening in turns.prompt + turns.answer for each in envelopes)
        is_bare = family.calls.bare and not family.envelopes  # then anything before it belongs to another format
        if is_bare and turns.one_call.lstrip()[:1] not in (family.calls.head[0], family.calls.trigger[:1]):
            continue
        if is_enveloped and writes_calls_as(turns, family.calls):
            return family
    return None


def _completed(known: ReplyFormat | None, turns: Turns, file: TokenizerFile, source: str) -> ReplyFormat:
    """Derives whatever a family leaves open, or everything."""
    reply = known or FALLBACK
    ends = file.end_texts() | set(reply.end_tokens)
    others = [token for token in file.markup_texts() if not _holds_any(reply.markers, [token])]
    own_ends = tuple(dict.fromkeys([*reply.end_tokens, *derive.derive_ends(turns, others, ends)]))
    ends.update(own_ends)
    thinking = reply.thinking or _known_thinking(source)
    envelopes = reply.envelopes
    envelope = None if envelopes else derive.derive_envelope(turns, ends)
    if envelope and not (thinking and _holds_any([envelope.opening], [thinking.opening, thinking.closing])):
        envelopes = (envelope,)
    thinking = thinking or derive.derive_thinking(turns, envelopes[0] if envelopes else None)
    if known is None:
        envelopes = tuple(derive.leading_to_calls(each, thinking, turns) for each in envelopes)
        calls = derive.derive_calls(turns, thinking, envelopes[0] if envelopes else None, ends)
        if calls is not None and not _holds_any(calls.markers, ends) and writes_calls_as(turns, calls):
            reply = ReplyFormat(DERIVED, calls)
        else:  # our own form of call does not fit inside an envelope
            envelopes = tuple(replace(each, is_optional=True) for each in envelopes)
    return replace(reply, thinking=thinking, envelopes=envelopes, end_tokens=own_ends)


def _known_thinking(source: str) -> Thinking | None:
    return next((style for style in THINKING.values() if style.opening in source or style.closing in source), None)


def _holds_any(markers: Collection[str], texts: Collection[str]) -> bool:
    return any(text in marker for marker in markers for text in texts)
