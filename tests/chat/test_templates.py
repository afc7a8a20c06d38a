"""Real models' templates: their formats are found, and no ordinary history is lost to one."""

import json
import re
from dataclasses import replace

import pytest

from support import models
from support.client import record
from support.grammars import Language
from support.replies import REAL, calls_in, chat_from, parse, real_chat
from support.slow import slow_except
from tokenloom.chat import detection
from tokenloom.chat.layout import ReplyLayout, ReplyStart
from tokenloom.chat.messages import tool_call
from tokenloom.chat.probe import beyond
from tokenloom.chat.switches import EFFORTS
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.options import Options, Tool

FORMATS = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "llama3_1": "llama3_json",
    "mistral_medium_3_5": "mistral",
    "gptoss": "harmony",
    "gemma4": "gemma4",
    "glm4moe": "glm45",
    "glm5": "glm47",
    "lfm2": "lfm2",
    "olmo3_instruct": "olmo3",
    "deepseekv3_v4": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v41",
    "muse_spark": "muse",
    "inkling": "inkling",
    "smollm2": "fallback",
    "gemma3": "fallback",
}
SOME_SLOW = slow_except(REAL, *FORMATS)
STRING = {"type": "string"}
TOOLS = (
    Tool(
        "look",
        "Looks.",
        record(city=STRING | {"description": "Where."}, days={"type": "array", "items": {"type": "integer"}}),
    ),
    Tool("odd", None, {"properties": {"x": {"anyOf": [STRING, {"type": "null"}]}, "y": {"type": ["integer", "null"]}}}),
)
ARGUMENTS = {"city": "São Paulo", "days": [1, 2]}


def said(role, word, **more):
    return {"role": role, "content": word and f"W_{word}", **more}


def calling(word, *ids):
    return said(
        "assistant", word, tool_calls=[tool_call(f"call_{each}_long", "look", {"city": f"W_in{each}"}) for each in ids]
    )


def result(call):
    return said("tool", f"out{call}", tool_call_id=f"call_{call}_long")


SYSTEM, QUESTION, ANSWER, NEXT = said("system", "sys"), said("user", "q"), said("assistant", "a"), said("user", "next")
HISTORIES = {
    "two system messages": [SYSTEM, said("system", "dev"), QUESTION],
    "a late system message": [SYSTEM, QUESTION, ANSWER, NEXT, said("system", "late")],
    "a greeting": [SYSTEM, ANSWER, QUESTION],
    "repeated roles": [QUESTION, NEXT, ANSWER, said("assistant", "more"), said("user", "last")],
    "an empty answer": [QUESTION, said("assistant", ""), NEXT],
    "a loop": [SYSTEM, QUESTION, calling("", 1), result(1), calling("", 2), result(2)],
    "parallel calls with prose": [QUESTION, calling("prose", 1, 2), result(1), result(2)],
    "a finished loop with prose": [QUESTION, calling("prose", 1), result(1), ANSWER, NEXT],
    "an interruption": [SYSTEM, QUESTION, calling("", 1), result(1), NEXT],
    "a call with no result": [QUESTION, calling("", 1), NEXT],
    "a result with no call": [QUESTION, ANSWER, result(1), NEXT],
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_family_is_found(name):
    assert real_chat(name).reply.name == FORMATS[name]


def check_own_turn(source):
    """What the template renders for a turn is what its model writes, so grammar and parser have to take it."""
    chat, tokenizer = chat_from(source)
    traits = chat.format.with_tools.traits
    options = Options(tools=TOOLS[:1], enable_thinking=True)
    calls = [("look", ARGUMENTS)] * (2 if traits.takes_parallel_calls else 1)
    turn = said("assistant", "", tool_calls=[tool_call(f"abcdefgh{n}", *call) for n, call in enumerate(calls)])
    prompt = chat.render([QUESTION], options)
    whole = chat.render(
        [QUESTION, turn | {"reasoning_content": "Hm."}], options.model_copy(update={"add_generation_prompt": False})
    )
    text = beyond(*(each.text.rpartition("W_q")[2] for each in (prompt, whole)))
    text = re.split("|".join(re.escape(tokenizer.decode([end])) for end in tokenizer.end_tokens), text)[0]
    start = prompt.start if "Hm." in text else replace(prompt.start, thinking=chat.reply.thinking)

    layout = ReplyLayout(start, chat.reply.calls, TOOLS[:1])
    language = Language(layout=layout, compiler=GrammarCompiler(tokenizer), tokenizer=tokenizer)
    assert text in language and calls_in(language.layout, text) == calls
    assert parse(language.layout, text)[:2] == ("Hm." if "Hm." in text else "", "")
    assert not set(tokenizer.encode(text)) & tokenizer.vocabulary.control
    return chat


WRITE_CALLS = [name for name in REAL if "tool_calls" in models.chat_template(name)]


@pytest.mark.parametrize("name", slow_except(WRITE_CALLS, *FORMATS.keys() & WRITE_CALLS))
def test_a_models_own_turn_is_accepted_and_read_back(name):
    check_own_turn(models.chat_template(name))


@pytest.mark.parametrize("name", [name for name in FORMATS if name in WRITE_CALLS])
def test_the_format_of_a_family_that_we_do_not_know_is_derived(name, monkeypatch):
    monkeypatch.setattr(detection, "FAMILIES", {})
    monkeypatch.setattr(detection, "THINKING", {})
    source = models.chat_template(name).replace("think>", "ponder>").replace("tool_call>", "action>")
    assert check_own_turn(source).reply.name == "derived"


@pytest.mark.parametrize("name", SOME_SLOW)
def test_no_ordinary_history_is_refused_or_loses_anything(name):
    for kind, messages in HISTORIES.items():
        tools = TOOLS if "call_" in json.dumps(messages) else ()
        text = real_chat(name).render(messages, Options(tools=tools)).text
        lost = [word for word in re.findall(r"W_\w+", json.dumps(messages)) if word not in text]
        assert not lost and (not tools or "odd" in text), kind


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma", "gptoss", "mistral", "deepseekv3_v4"])
def test_a_late_system_message_leaves_the_prompt_before_it_as_it_was(name):
    *earlier, late = HISTORIES["a late system message"]
    before, after = (real_chat(name).render(each, Options()).text for each in (earlier, [*earlier, late]))
    assert after.startswith(before[: before.index("W_next")])


@pytest.mark.parametrize("name", SOME_SLOW)
def test_prose_and_the_order_of_results_do_not_change_how_a_prompt_ends(name):
    plain, odd = (
        real_chat(name).render([QUESTION, *turn], Options(tools=TOOLS)).text
        for turn in ([calling("", 1, 2), result(1), result(2)], [calling("prose", 1, 2), result(2), result(1)])
    )
    assert plain.partition("W_out2")[2] == odd.partition("W_out2")[2]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "deepseekv4_1_flash"])
def test_a_thought_that_is_continued_has_no_other_before_it(name):
    messages = [QUESTION, {"role": "assistant", "content": "<think>\nSo"}]
    prompt = real_chat(name).render(messages, Options(continue_final_message=True))
    assert prompt.text.partition("W_q")[2].count("think>") == 1 and prompt.text.endswith("<think>\nSo")
    assert prompt.start.thinking.opened


def test_an_answer_that_is_continued_is_not_left_inside_a_thought():
    chat, _ = chat_from(
        "{% for m in messages %}<|{{ m.role }}|>{{ '<think>' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    )
    assert chat.render([QUESTION, ANSWER], Options(continue_final_message=True)).text.endswith("<think></think>\n\nW_a")


def test_a_format_whose_tags_are_the_parameters_names_is_derived():
    check_own_turn("""{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}
{%- for c in m.tool_calls %}<use tool="{{ c.function.name }}">{% for k, v in c.function.arguments.items() -%}
<{{ k }}>{{ v if v is string else v | tojson }}</{{ k }}>{% endfor %}</use>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}""")


def test_harmonys_less_usual_messages():
    reply = real_chat("gptoss").reply
    thought = reply.thinking.opening + "Hm." + reply.thinking.closing
    text = thought * 2 + "<|channel|>final <|constrain|>json<|message|>{}"
    assert parse(ReplyLayout(ReplyStart(reply.thinking, reply.envelopes)), text) == ("Hm.\n\nHm.", "{}", [])
    assert reply.call_openings == [" to=functions."]


def test_calls_are_written_into_the_content_of_a_template_that_asks_for_them_but_drops_them():
    source = """{% if tools %}{{ tools | tojson }} Call so: <tool_call>\n{"name": NAME}{% endif %}
{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"""
    chat, _ = chat_from(source)
    text = chat.render([QUESTION, calling("", 1), result(1)], Options(tools=TOOLS)).text
    assert chat.reply.name == "hermes" and "Functions that you can call" not in text
    assert text.endswith('<tool_call>\n{"name": "look", "arguments": {"city": "W_in1"}}\n</tool_call><|tool|>W_out1')


@pytest.mark.parametrize("thinks", [True, False])
def test_a_written_call_has_one_empty_thought_before_it(thinks):
    source = """{{ tools | tojson }} <tool_call>\n{"name": NAME}{% for m in messages %}<|{{ m.role }}|>
{%- if m.role == "assistant" and not enable_thinking %}<think></think>{% endif %}{{ m.content }}{% endfor %}"""
    text = chat_from(source)[0].render(
        [QUESTION, calling("", 1), result(1)], Options(tools=TOOLS, enable_thinking=thinks)
    )
    assert "<|assistant|><think></think><tool_call>" in text.text


def test_an_end_token_inside_a_reply_does_not_end_it():
    _, tokenizer = chat_from(models.chat_template("gptoss"))
    assert tokenizer.decode(tokenizer.end_tokens) == "</s><|return|><|call|>"


@pytest.mark.parametrize("name", SOME_SLOW)
def test_every_effort_is_taken_and_off_stops_the_thinking(name):
    chat = real_chat(name)
    for effort in EFFORTS:
        chat.render([QUESTION], Options(reasoning_effort=effort))
    for off in (Options(enable_thinking=False), Options(reasoning_effort="none"), Options(thinking_token_budget=0)):
        assert chat.render([QUESTION], off).start.thinking is None or chat.thinking_budget(off) == 0


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("gptoss", {"reasoning_effort": "max"}, "Reasoning: high"),
        ("gptoss", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("qwen3_8", {"reasoning_effort": "high"}, "xhigh"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        ("deepseekv3_v5", {"reasoning_effort": "high"}, "<｜Assistant｜><think>"),
        ("deepseekv3_v5", {"chat_template_kwargs": {"enable_thinking": True}}, "<｜Assistant｜><think>"),
        ("qwen3", {"thinking_token_budget": 0}, "<think>\n\n</think>"),
    ],
)
def test_a_switch_is_mapped_to_what_the_template_takes(name, fields, expected):
    assert expected in real_chat(name).render([QUESTION], Options(**fields)).text
    assert real_chat(name).ignored(Options(**fields)) == []


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "\n</think>\n\n"),
        ("glm5", "</think>"),
        ("gemma4_v5", "\n<channel|>"),
        ("gptoss", "<|end|><|start|>assistant"),
    ],
)
def test_a_budget_ends_the_thinking_as_the_template_does(name, ending):
    assert real_chat(name).reply.thinking.ending == ending
