"""The operator's limits on a request, and the options that cannot act where they were sent."""

from collections.abc import Sequence

from tokenloom.chat.renderer import Chat
from tokenloom.errors import RequestError
from tokenloom.options import Body, Options
from tokenloom.options.reading import SPELLINGS
from tokenloom.serving.settings import EngineSettings

_CHAT_ONLY = [
    "tool_choice",
    "parallel_tool_calls",
    "enable_thinking",
    "reasoning_effort",
    "thinking_token_budget",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
]
_MOST_ECHOED = 1 << 26
_USUAL_ANSWER = 1024  # tokens that an answer with no cap has to have logprobs for


def check_list_lengths(body: Body, settings: EngineSettings) -> None:
    """Counts a body's lists before any of their items is read."""
    for name in ("messages", "input", "text"):  # the last two hold a conversation only if they are lists
        _check_count(name, body.count(name, list), settings.max_messages, "messages")
    for names, most, what in (
        (("tools", "functions"), settings.max_tools, "tools"),
        (SPELLINGS["banned_strings"].names, settings.max_stops, "banned strings"),
        (SPELLINGS["logit_bias"].names, settings.max_biases, "logit_bias entries"),
    ):
        for name in names:
            _check_count(name, body.count(name, list, dict), most, what)


def check_limits(options: Options, num_prompts: int, settings: EngineSettings) -> None:
    """All the limits that can be checked without tokenizing."""
    _check_count("n", num_prompts * options.n, settings.max_choices, "choices (n times prompts)")
    _check_count("tools", len(options.tools), settings.max_tools, "tools")
    _check_count("stop", len(options.stop), settings.max_stops, "stop strings")
    _check_count("banned_strings", len(options.banned_strings), settings.max_stops, "banned strings")
    _check_count("logit_bias", len(options.logit_bias), settings.max_biases, "logit_bias entries")
    _check_count("top_logprobs", options.logprobs or 0, settings.max_logprobs, "logprobs")
    _check_count("prompt_logprobs", options.prompt_logprobs or 0, settings.max_logprobs, "logprobs")
    for cap in (options.max_tokens, settings.max_output_tokens):
        if cap is not None and options.min_tokens > cap:
            raise RequestError(f"min_tokens is above the cap of {cap} tokens", "min_tokens")


def answer_caps(options: Options, prompt_lengths: Sequence[int], context: int, settings: EngineSettings) -> list[int]:
    """The most tokens in an answer to each prompt. It raises if their logprobs would pass the limit.

    A request with no cap of its own is not refused for the whole context that it might fill. Its answers end where its
    logprobs reach the limit, provided that this leaves room for a usual answer.
    """
    most = min(context, settings.max_output_tokens or context)
    is_capped = options.max_tokens is not None and options.max_tokens < most
    if options.max_tokens is not None:
        most = min(most, options.max_tokens)
    caps = [min(most, context - length) for length in prompt_lengths]

    for_prompts = 0
    if options.prompt_alternatives is not None:
        for_prompts = options.n * sum(prompt_lengths) * (options.prompt_alternatives + 1)
    for_a_token = 0 if options.logprobs is None else options.n * (options.logprobs + 1)
    promised = caps if is_capped else [min(cap, _USUAL_ANSWER) for cap in caps]
    total = for_prompts + for_a_token * sum(promised)
    if total > settings.max_total_logprobs:
        message = (
            f"the request asks for {total} logprobs (choices times tokens times alternatives); the limit is "
            f"{settings.max_total_logprobs}, so lower n, max_tokens or the number of alternatives"
        )
        raise RequestError(message, "logprobs" if options.prompt_logprobs is None else "prompt_logprobs")
    if for_a_token and not is_capped:
        spare_for_each = (settings.max_total_logprobs - total) // (for_a_token * len(caps))
        return [min(cap, tokens + spare_for_each) for cap, tokens in zip(caps, promised, strict=True)]
    return caps


def check_echo(characters: int) -> None:
    """An echoed prompt is repeated in each of its choices, at no cost in steps."""
    if characters > _MOST_ECHOED:
        raise RequestError(f"echo would repeat more than {_MOST_ECHOED} characters of prompts", "echo")


def unusable_options(options: Options, defaults: Options, chat: Chat | None) -> list[str]:
    """Refuses the options that cannot act here, or names them if the answer is right without them.

    `chat` is None for a raw prompt. What the operator's `defaults` set is neither refused nor named.
    """
    if chat is not None and options.echo:
        raise RequestError("echo works only on /v1/completions; prompt_logprobs scores a chat", "echo")
    if chat is None and options.tools:
        raise RequestError("tools need a conversation: use /v1/chat/completions", "tools")
    if options.close_json and not (options.output_format or options.tools or defaults.close_json):
        raise RequestError("close_json needs a schema, a grammar or tools", "close_json")
    if chat is None:
        return [name for name in _CHAT_ONLY if getattr(options, name) != getattr(defaults, name)]
    operators = chat.ignored(defaults)
    return [name for name in chat.ignored(options) if name not in operators]


def _check_count(param: str, count: int, most: int, what: str) -> None:
    if count > most:
        raise RequestError(f"the request has {count} {what}; the limit is {most}", param)
