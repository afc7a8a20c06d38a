"""The reply formats that we know by name. Any other is derived from its template."""

from dataclasses import replace

from tokenloom.chat.arguments import Keywords, Literal, Nested, Tagged
from tokenloom.chat.formats import CallFormat, Envelope, ReplyFormat, Thinking
from tokenloom.grammar.notation import Notation

# By the names that --reasoning-parser takes. The white space is used only if the template shows none of its own.
THINKING = {
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
    "minimax_m3": Thinking("<mm:think>", "</mm:think>"),
    "think": Thinking("<think>", "</think>", "\n", "\n\n"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    "command": Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    "apertus": Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
}

_JSON_HEAD = '{"name": "{name}", "arguments": '
_PYTHONIC = Notation(is_python=True)


def _json_list(trigger: str, closing: str = "") -> CallFormat:
    return CallFormat(trigger, _JSON_HEAD, lead="[", tail="}", separator=", ", closing="]" + closing)


def _function_tags(tag: str, arguments: Tagged) -> CallFormat:
    return CallFormat(
        f"<{tag}>",
        "<function={name}>\n",
        lead="\n",
        arguments=arguments,
        tail=f"</function>\n</{tag}>",
        separator=f"\n<{tag}>\n",
    )


def _glm(space: str) -> CallFormat:
    return CallFormat(
        "<tool_call>",
        "{name}" + space,
        arguments=Tagged("<arg_key>", f"</arg_key>{space}<arg_value>", "</arg_value>" + space),
        tail="</tool_call>",
        separator=space + "<tool_call>",
    )


def _deepseek(head: str, tail: str, separator: str) -> CallFormat:
    return CallFormat(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>" + head,
        tail=tail + "<｜tool▁call▁end｜>",
        separator=separator,
        closing="<｜tool▁calls▁end｜>",
    )


def _dsml(section: str, prefix: str = "｜DSML｜") -> CallFormat:
    typed = (("string", '" string="true">'),)
    return CallFormat(
        f"<{prefix}{section}>",
        f'<{prefix}invoke name="{{name}}">\n',
        lead="\n",
        arguments=Tagged(f'<{prefix}parameter name="', '" string="false">', f"</{prefix}parameter>\n", typed),
        tail=f"</{prefix}invoke>",
        separator="\n",
        closing=f"\n</{prefix}{section}>",
    )


def _harmony() -> ReplyFormat:
    """Its template puts the recipient before the channel, and the model mostly puts it after."""
    next_message = "<|end|><|start|>assistant"
    heads = [
        f"{address}{kind}<|message|>"
        for address in (" to=functions.{name}<|channel|>commentary", "<|channel|>commentary to=functions.{name}")
        for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
    ]
    calls = CallFormat(
        "",
        heads[0],
        arguments=Literal(Notation(is_loose=True, has_lines=True)),
        bare=True,
        also=tuple((heads[0], other) for other in heads[1:]),
    )
    envelopes = (
        Envelope("<|channel|>final<|message|>", "<|end|>"),
        Envelope("<|channel|>commentary<|message|>", next_message, before_end=None, before_calls=""),
        Envelope("<|channel|>final <|constrain|>json<|message|>", "<|end|>", is_optional=True),
    )
    thinking = Thinking("<|channel|>analysis<|message|>", next_message, is_message=True)
    return ReplyFormat("harmony", calls, thinking, envelopes, end_tokens=("<|return|>", "<|call|>"))


def _muse() -> ReplyFormat:
    next_message = "<|eom|><|start|>assistant"
    calls = CallFormat(
        "",
        ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n',
        arguments=Tagged('<atem:parameter name="', '">', "</atem:parameter>\n"),
        tail="</atem:invoke>\n</atem:function_calls>",
        separator=next_message,
        bare=True,
    )
    envelopes = (
        Envelope(" to=user<|message|>", next_message, before_end=None, before_calls=""),
        Envelope(" to=commentary<|message|>", next_message, before_end=None, before_calls=""),
    )
    return ReplyFormat("muse", calls, Thinking(" to=self<|message|>", next_message, is_message=True), envelopes)


def _inkling() -> ReplyFormat:
    calls = CallFormat(
        "",
        '{name}<|content_invoke_tool_json|>{"name":"{name}","args":',
        arguments=Literal(Notation(",", ":")),
        tail="}<|end_message|>",
        separator="<|message_model|>",
        bare=True,
    )
    thinking = Thinking("<|content_thinking|>", "<|end_message|><|message_model|>", is_message=True)
    envelope = Envelope("<|content_text|>", "<|end_message|>", before_calls="<|message_model|>")
    return ReplyFormat("inkling", calls, thinking, (envelope,))


def _solar() -> ReplyFormat:
    calls = CallFormat(
        "<|tool_calls|>",
        "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
        tail="<|tool_call:end|>",
        separator="",
    )
    thinking = Thinking("<|think|>", "<|end|><|begin|>assistant", is_message=True)
    envelope = Envelope("<|content|>", "<|end|>", before_calls="<|begin|>assistant")
    return ReplyFormat("solar", calls, thinking, (envelope,), end_tokens=("<|flush|>", "<|calls|>"))


def _kimi_k3() -> ReplyFormat:
    typed = tuple((kind, f'" type="{kind}"<|sep|>') for kind in ("number", "boolean", "null", "array", "object"))
    calls = CallFormat(
        "<|open|>tools<|sep|>",
        '<|open|>call tool="{name}" index="{index}"<|sep|>',
        arguments=Tagged('<|open|>argument key="', '" type="string"<|sep|>', "<|close|>argument<|sep|>", typed),
        tail="<|close|>call<|sep|>",
        separator="",
        closing="<|close|>tools<|sep|><|close|>message<|sep|>",
    )
    envelope = Envelope("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>", "")
    return ReplyFormat("kimi_k3", calls, Thinking("<|open|>think<|sep|>", "<|close|>think<|sep|>"), (envelope,))


_MINIMAX_MARK = "]<]minimax[>["

FALLBACK = ReplyFormat("fallback", _json_list("<tool_call>", "</tool_call>"))

_FAMILIES = (
    ReplyFormat(
        "hermes",
        CallFormat("<tool_call>", _JSON_HEAD, lead="\n", tail="}\n</tool_call>", separator="\n<tool_call>\n"),
        signatures=('<tool_call>\n{"name"',),
    ),
    ReplyFormat(
        "qwen3_coder",
        _function_tags("tool_call", Tagged("<parameter=", ">\n", "\n</parameter>\n", notation=_PYTHONIC)),
        signatures=("<tool_call>\n<function=",),
    ),
    ReplyFormat(
        "seed_oss", _function_tags("seed:tool_call", Tagged("<parameter=", ">", "</parameter>\n", notation=_PYTHONIC))
    ),
    ReplyFormat("glm45", _glm("\n"), end_tokens=("<|observation|>",), signatures=("</arg_key>\n<arg_value>",)),
    ReplyFormat("glm47", _glm(""), end_tokens=("<|observation|>",), signatures=("</arg_key><arg_value>",)),
    ReplyFormat(
        "mistral",
        CallFormat(
            "[TOOL_CALLS]",
            "{name}[ARGS]",
            separator="[TOOL_CALLS]",
            also=(("{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]"),),
        ),
    ),
    ReplyFormat("mistral_list", replace(_json_list("[TOOL_CALLS]"), also=(("[", " ["), ("}", ', "id": "{id}"}')))),
    ReplyFormat(
        "llama3_json",
        CallFormat("<|python_tag|>", '{"name": "{name}", "parameters": ', tail="}", bare=True),
        signatures=('{"name": function name, "parameters"',),
    ),
    _harmony(),
    ReplyFormat(
        "gemma4",
        CallFormat(
            "<|tool_call>",
            "call:{name}",
            arguments=Literal(Notation(",", ":", is_python=True, quote='<|"|>')),
            tail="<tool_call|>",
            separator="<|tool_call>",
        ),
        end_tokens=("<turn|>", "<|tool_response>"),
    ),
    ReplyFormat(
        "lfm2",
        CallFormat(
            "<|tool_call_start|>",
            "{name}(",
            lead="[",
            arguments=Keywords(),
            tail=")",
            separator=", ",
            closing="]<|tool_call_end|>",
        ),
        signatures=("<|tool_list_start|>", "List of tools: ["),
    ),
    ReplyFormat(
        "olmo3",
        CallFormat(
            "<function_calls>", "{name}(", arguments=Keywords(), tail=")", separator="\n", closing="</function_calls>"
        ),
    ),
    ReplyFormat("deepseek_v3", _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```", "\n")),
    ReplyFormat("deepseek_v31", _deepseek("{name}<｜tool▁sep｜>", "", "")),
    ReplyFormat("deepseek_v32", _dsml("function_calls")),
    ReplyFormat("deepseek_v4", _dsml("tool_calls")),
    ReplyFormat("deepseek_v41", _dsml("calls", "｜DSML｜ ")),
    ReplyFormat(
        "kimi_k2",
        CallFormat(
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            arguments=Literal(Notation(is_loose=True)),
            tail="<|tool_call_end|>",
            separator="",
            closing="<|tool_calls_section_end|>",
            own_id="functions.{name}:{index}",
        ),
    ),
    _kimi_k3(),
    ReplyFormat(
        "minimax_m1",
        CallFormat("<tool_calls>", _JSON_HEAD, lead="\n", tail="}", separator="\n", closing="\n</tool_calls>"),
    ),
    ReplyFormat(
        "minimax_m2",
        CallFormat(
            "<minimax:tool_call>",
            '<invoke name="{name}">\n',
            lead="\n",
            arguments=Tagged('<parameter name="', '">', "</parameter>\n"),
            tail="</invoke>",
            separator="\n",
            closing="\n</minimax:tool_call>",
        ),
    ),
    ReplyFormat(
        "minimax_m3",
        CallFormat(
            f"{_MINIMAX_MARK}<tool_call>",
            f'{_MINIMAX_MARK}<invoke name="{{name}}">',
            lead="\n",
            arguments=Nested(_MINIMAX_MARK),
            tail="</invoke>",
            separator="\n",
            closing=f"\n{_MINIMAX_MARK}</tool_call>",
        ),
    ),
    ReplyFormat(
        "command",
        CallFormat(
            "<|START_ACTION|>",
            '{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
            lead="[\n    ",
            tail="}",
            separator=",\n    ",
            closing="\n]<|END_ACTION|>",
        ),
    ),
    ReplyFormat(
        "granite",
        _json_list("<|tool_call|>"),
        envelopes=(Envelope("<response>", "</response>", is_optional=True),),
        signatures=("<|tool_call|>",),
    ),
    ReplyFormat("nemotron_v2", _json_list("<TOOLCALL>", "</TOOLCALL>\n"), signatures=("<TOOLCALL>[",)),
    _muse(),
    _inkling(),
    _solar(),
    ReplyFormat(
        "functionary",
        CallFormat("", "{name}\n", separator=">>>", bare=True),
        envelopes=(Envelope("all\n", ">>>", before_end=None, before_calls=""),),
    ),
    FALLBACK,
)
FAMILIES = {family.name: family for family in _FAMILIES}
