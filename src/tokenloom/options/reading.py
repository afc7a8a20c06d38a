"""From a request's fields to Options."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from tokenloom.errors import RequestError
from tokenloom.options.body import Body, expect
from tokenloom.options.declared import Options, ProcessorCall, Spellings
from tokenloom.options.formats import read_format
from tokenloom.options.thinking import SWITCH_VARIABLES, read_thinking, switch_in
from tokenloom.options.tools import read_tool_choice, read_tools

SPELLINGS = {
    option: next((item for item in info.metadata if isinstance(item, Spellings)), Spellings((option,)))
    for option, info in Options.model_fields.items()
}

# Values that mean "unset" under one spelling only.
_ZERO_IS_EVERYTHING = ("penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range", "dry_range")
_UNSET_AS = {"n_predict": (-1, -2), "num_predict": (-1, -2)} | dict.fromkeys(_ZERO_IS_EVERYTHING, (0,))
_NO_EFFORT = ("reasoning_effort", "none")

# An option's value, and the field that it came from.
Found = dict[str, tuple[Any, str]]


def read_options(body: Body, defaults: Mapping[str, Any], given: Found | None = None) -> Options:
    """Reads every option that `body` sets. `given` holds those that a wire protocol has read in its own way."""
    found = {**read_fields(body, skip=given or {}), **{k: v for k, v in (given or {}).items() if v[0] is not None}}
    if _has_a_switch(found):
        defaults = _without_switches(defaults)
    try:
        return Options.model_validate({**defaults, **{option: value for option, (value, _) in found.items()}})
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0])
        param = found.get(option, (None, option))[1]
        raise RequestError(f"{param}: {first['msg'].removeprefix('Value error, ')}", param) from None


def read_fields(body: Body, skip: Mapping[str, object]) -> Found:
    found = read_thinking(body)
    for option, spellings in SPELLINGS.items():
        for name in reversed(spellings.names if option not in skip else ()):
            value = body.take(name)
            if value is not None and value not in (*spellings.unset, *_UNSET_AS.get(name, ())):
                found[option] = (value, name)
    _split_stop_tokens(found)
    for option, reader in _READERS.items():
        if option not in skip and (read := reader(body)) is not None:
            found[option] = read
    _read_windows(body, found)
    return found


def _has_a_switch(found: Found) -> bool:
    variables, _ = found.get("chat_template_kwargs", (None, ""))
    return "enable_thinking" in found or "reasoning_effort" in found or switch_in(variables) is not None


def _without_switches(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A request's word on thinking overrules the operator's, however each is spelled."""
    kept = {
        name: value for name, value in defaults.items() if name != "enable_thinking" and (name, value) != _NO_EFFORT
    }
    variables = defaults.get("chat_template_kwargs", {})
    return kept | {
        "chat_template_kwargs": {name: variables[name] for name in variables if name not in SWITCH_VARIABLES}
    }


def _read_windows(body: Body, found: Found) -> None:
    """SillyTavern sends one slider under every server's name. If 0 means everything under one, it does under all."""
    if any(body.raw(name) == 0 for name in _ZERO_IS_EVERYTHING):
        for option in ("repeat_last_n", "dry_penalty_last_n"):
            if found.get(option, (None, ""))[0] == 0:
                del found[option]


def _split_stop_tokens(found: Found) -> None:
    """TabbyAPI's clients put token ids among the stop strings."""
    stops, param = found.get("stop", (None, ""))
    tokens, _ = found.get("stop_token_ids", ([], ""))
    if isinstance(stops, list) and isinstance(tokens, list) and (ids := [s for s in stops if type(s) is int]):
        found["stop"] = ([stop for stop in stops if type(stop) is not int], param)
        found["stop_token_ids"] = (tokens + ids, param)


def _read_logprobs(body: Body) -> tuple[Any, str] | None:
    wanted = body.take("logprobs")
    top = body.take("top_logprobs")
    llama_top = body.take("n_probs")
    if wanted is False and top:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    if wanted is False:
        return None, "logprobs"
    if top is not None and (wanted is True or top):
        return top, "top_logprobs"
    if wanted is None or wanted is True:
        return (llama_top, "n_probs") if llama_top else (0, "logprobs") if wanted else None
    return wanted, "logprobs"


def _read_processors(body: Body) -> tuple[Any, str] | None:
    calls = []
    for index, item in enumerate(body.optional("logits_processors", list) or []):
        if isinstance(item, str) or callable(item):  # JSON cannot hold a callable: only Python callers can
            calls.append(ProcessorCall(item))
            continue
        path = f"logits_processors[{index}]"
        call = Body(expect(item, dict, path), path)
        name = call.required("name", str)
        args = call.optional("args", dict)
        if unknown := call.ignored():
            raise RequestError(f"{unknown[0]} is unknown: a processor has a name and args", unknown[0])
        calls.append(ProcessorCall(name, args or {}))
    return (calls, "logits_processors") if calls else None


_READERS = {
    "logprobs": _read_logprobs,
    "logits_processors": _read_processors,
    "output_format": read_format,
    "tools": read_tools,
    "tool_choice": read_tool_choice,
}
