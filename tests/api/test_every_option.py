"""Every option, on every route, streamed and not, either visibly acts or is refused by name."""

import functools
import itertools
from dataclasses import dataclass, field

import pytest

from support import protocols
from support.client import CAT, CHAT, DOG, EOS, FLAG, LAMP, NO_EOS, PING, TEXT, force, json_format, record
from support.protocols import LLAMA, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES
from support.slow import slow_except
from tokenloom.options import Body, Options, read_options
from tokenloom.options.reading import SPELLINGS

ROUTES = (CHAT, TEXT, RESPONSES, MESSAGES, LLAMA, OLLAMA_CHAT, OLLAMA_GENERATE)
SCORES = (CHAT, TEXT, RESPONSES, LLAMA, OLLAMA_CHAT, OLLAMA_GENERATE)
CALLERS = (CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT)
TALKS = (*CALLERS, OLLAMA_GENERATE)
HOT = {"temperature": 2, "seed": 1, "max_tokens": 4, "logit_bias": NO_EOS}
CATS = {"logit_bias": force(CAT), "max_tokens": 4}
ENDS = {"logit_bias": force(EOS) | {str(CAT): 60}, "max_tokens": 3}
# A cat is far ahead of a dog, and both of all else; then a little ahead, once a penalty could tell.
PETS = {"logit_bias": {str(CAT): 100, str(DOG): 80}, "max_tokens": 5}
DRY = PETS | {"dry_multiplier": 3, "dry_base": 20, "dry_allowed_length": 1}
CLOSE = {"logits_processors": [{"name": "even"}], "max_tokens": 4}
THINKS = CATS | {"chat_template_kwargs": {"enable_thinking": True}}
CALLS = {"tools": [PING], "tool_choice": "required", "max_tokens": 60}


@dataclass(frozen=True)
class Case:
    change: dict
    base: dict = field(default_factory=lambda: CATS)
    only: tuple = ROUTES  # on other routes it has to be refused or named
    see: str = "answer"


CASES = {
    "max_tokens": Case({"max_tokens": 2}),
    "min_tokens": Case({"min_tokens": 2}, ENDS),
    "n": Case({"n": 2}, only=(CHAT, TEXT, LLAMA)),
    "stop": Case({"stop": ["t c"]}),
    "stop_token_ids": Case({"stop_token_ids": [CAT]}),
    "include_stop_str_in_output": Case({"include_stop_str_in_output": True}, CATS | {"stop": ["t c"]}),
    "ignore_eos": Case({"ignore_eos": True}, ENDS),
    "skip_special_tokens": Case({"skip_special_tokens": False}, {"logit_bias": force(1), "max_tokens": 1}),
    "seed": Case({"seed": 2}, HOT),
    "temperature": Case({"temperature": 0.1}, HOT),
    "temperature_last": Case({"temperature_last": True}, HOT | {"min_p": 0.1}),
    "dynatemp_range": Case({"dynatemp_range": 50}, HOT | {"temperature": 0.5}),
    "dynatemp_exponent": Case({"dynatemp_exponent": 9}, HOT | {"dynatemp_range": 1.5}),
    "top_n_sigma": Case({"top_n_sigma": 0.3}, HOT),
    "top_k": Case({"top_k": 2}, HOT),
    "tfs": Case({"tfs": 0.5}, HOT),
    "typical_p": Case({"typical_p": 0.1}, HOT),
    "top_p": Case({"top_p": 0.05}, HOT),
    "min_p": Case({"min_p": 0.5}, HOT),
    "top_a": Case({"top_a": 100}, HOT),
    "xtc_probability": Case({"xtc_probability": 1}, HOT | {"xtc_threshold": 0.001}),
    "xtc_threshold": Case({"xtc_threshold": 0.001}, HOT | {"xtc_probability": 1}),
    "mirostat": Case({"mirostat": 2}, HOT),
    "mirostat_tau": Case({"mirostat_tau": 1}, HOT | {"mirostat": 2}),
    "mirostat_eta": Case({"mirostat_eta": 5}, HOT | {"mirostat": 2}),
    "logit_bias": Case({"logit_bias": force(DOG)}),
    "presence_penalty": Case({"presence_penalty": 2}, CLOSE),
    "frequency_penalty": Case({"frequency_penalty": 2}, CLOSE),
    "repetition_penalty": Case({"repetition_penalty": 3}, PETS),
    "repeat_last_n": Case({"repeat_last_n": 1}, PETS | {"repetition_penalty": 3}),
    "dry_multiplier": Case({"dry_multiplier": 0}, DRY),
    "dry_base": Case({"dry_base": 1}, DRY),
    "dry_allowed_length": Case({"dry_allowed_length": 9}, DRY),
    "dry_penalty_last_n": Case({"dry_penalty_last_n": 1}, DRY),
    "dry_sequence_breakers": Case({"dry_sequence_breakers": ["cat"]}, DRY),
    "allowed_token_ids": Case({"allowed_token_ids": [DOG]}),
    "banned_tokens": Case({"banned_tokens": [CAT]}),
    "banned_strings": Case({"banned_strings": ["t c"]}),
    "logits_processors": Case({"logits_processors": [{"name": "no_repeat"}]}),
    "logprobs": Case({"logprobs": True, "top_logprobs": 1}, only=SCORES),
    "logprobs_mode": Case({"logprobs_mode": "processed"}, CATS | {"logprobs": True}, SCORES),
    "prompt_logprobs": Case({"prompt_logprobs": 1}, only=(CHAT, TEXT)),
    "echo": Case({"echo": True}, only=(TEXT, LLAMA)),
    "output_format": Case({"response_format": json_format(FLAG)}),
    "close_json": Case({"close_json": True}, CATS | {"guided_json": record(a={"type": "string"}), "max_tokens": 9}),
    "tools": Case({"tools": [LAMP]}, only=CALLERS),
    "tool_choice": Case({"tool_choice": "required"}, CATS | {"tools": [LAMP]}, CALLERS),
    "parallel_tool_calls": Case({"parallel_tool_calls": False}, CALLS | {"logit_bias": NO_EOS}, CALLERS),
    "enable_thinking": Case({"enable_thinking": True}, only=TALKS),
    "reasoning_effort": Case({"reasoning_effort": "high"}, only=TALKS),
    "thinking_token_budget": Case({"thinking_token_budget": 1}, THINKS, TALKS),
    "chat_template_kwargs": Case({"chat_template_kwargs": {"enable_thinking": True}}, only=TALKS),
    "add_generation_prompt": Case({"add_generation_prompt": False}, only=TALKS),
    "continue_final_message": Case({"continue_final_message": True}, only=TALKS),
    "prediction": Case(
        {"prediction": {"type": "content", "content": " cat" * 9}}, CATS | {"max_tokens": 2}, see="predicted"
    ),
    "cache_salt": Case({"cache_salt": ...}, see="cached"),
    "priority": Case({"priority": -1}, see="order"),
}
SALTS = itertools.count()


def test_every_option_has_a_case():
    assert CASES.keys() == Options.model_fields.keys()


def ask(client, route, stream, fields):
    if route in (CHAT, TEXT):
        return client.choices(route, stream=stream, stream_options={"include_usage": True}, **fields)
    return protocols.choices(client, route, stream=stream, **fields)


def observe(client, route, stream, fields, see="answer"):
    fields = {name: f"salt {next(SALTS)}" if value is ... else value for name, value in fields.items()}
    accepted = client.metric("spec_decode_num_accepted_tokens_total") if see == "predicted" else 0
    choices = ask(client, route, stream, fields)
    usage = choices[0].usage
    if see == "predicted":
        return client.metric("spec_decode_num_accepted_tokens_total") > accepted
    if see == "cached":
        return usage["prompt_tokens_details"]["cached_tokens"] > 0
    calls = [[(call["name"], call["arguments"]) for call in choice.calls.values()] for choice in choices]
    said = [(c.text, c.reasoning, c.finish, c.entries, c.columns, c.prompt_logprobs) for c in choices]
    return said, calls, usage["prompt_tokens"], usage["completion_tokens"]


def overtakes(client, route, fields, stream):
    """Whether the request takes the place of one among a crowd that fills the server."""
    client.wait_running(0)
    with client.open_socket(TEXT, n=32, max_tokens=1000, logit_bias=NO_EOS, temperature=2):
        client.wait_running(32)
        before = client.metric("num_preemptions_total")
        ask(client, route, stream, fields)
        return client.metric("num_preemptions_total") > before


def named_in(response):
    if response.status_code != 400:
        return response.headers["x-ignored-fields"].removeprefix("options.")
    error = response.json()["error"]
    return error["param"] if isinstance(error, dict) else error.split()[0]  # Ollama's is only a sentence


@pytest.fixture(scope="module")
def baseline(thinker):
    seen = functools.cache(lambda route, text: observe(thinker, route, False, bases[text]))
    bases = {repr(case.base): case.base for case in CASES.values()}
    return lambda route, base: seen(route, repr(base))


@pytest.mark.parametrize("route", slow_except(ROUTES, *ROUTES[:-1]))
@pytest.mark.parametrize("option", CASES)
def test_the_option_acts_or_is_refused(thinker, baseline, route, option):
    case = CASES[option]
    changed = case.base | case.change
    if route not in case.only:
        for stream in (False, True):
            response = protocols.post(thinker, route, stream=stream, max_tokens=1, **case.change)
            assert named_in(response) in case.change
    elif case.see == "order":
        assert all(overtakes(thinker, route, changed, stream) for stream in (False, True))
    elif case.see == "answer":
        whole, streamed = (observe(thinker, route, stream, changed) for stream in (False, True))
        assert whole == streamed != baseline(route, case.base)
    else:
        baseline(route, case.base)
        before = observe(thinker, route, False, case.base, case.see)
        assert all(observe(thinker, route, stream, changed, case.see) != before for stream in (False, True))


@pytest.mark.parametrize("option", [option for option in CASES if len(SPELLINGS[option].names) > 1])
def test_other_spellings_mean_the_same(option):
    value, names = CASES[option].change[option], SPELLINGS[option].names
    expected = read_options(Body({option: value}), {})
    assert expected != Options() and all(read_options(Body({name: value}), {}) == expected for name in names)
