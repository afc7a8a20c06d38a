"""The many spellings of whether a model is to think, and how hard."""

from typing import Any, Literal

from tokenloom.options.body import Body

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # from least to most
# Template variables that a request may use as the switch, whichever the model's own template reads.
SWITCH_VARIABLES = ("enable_thinking", "thinking")


def read_thinking(body: Body) -> dict[str, tuple[Any, str]]:
    """The options that Ollama's `think`, OpenAI's and OpenRouter's `reasoning`, and Anthropic's `thinking` set."""
    found: dict[str, tuple[Any, str]] = {}
    for name in ("think", "thinking", "reasoning"):
        value = body.take(name)
        if isinstance(value, str):
            found["reasoning_effort"] = (value, name)
        elif isinstance(value, bool):
            found["enable_thinking"] = (value, name)
        elif value is not None:
            found |= _read_object(body.inner(name))
    return found


def _read_object(inner: Body) -> dict[str, tuple[Any, str]]:
    found: dict[str, tuple[Any, str]] = {}
    if (mode := inner.optional("type", str)) is not None:
        found["enable_thinking"] = (mode != "disabled", inner.path("type"))
    for name, option in (
        ("enabled", "enable_thinking"),
        ("effort", "reasoning_effort"),
        ("max_tokens", "thinking_token_budget"),
        ("budget_tokens", "thinking_token_budget"),
    ):
        if (value := inner.take(name)) is not None:
            found[option] = (value, inner.path(name))
    return found


def switch_in(variables: Any) -> bool | None:
    """What some `chat_template_kwargs` say."""
    values = [variables.get(name) for name in SWITCH_VARIABLES] if isinstance(variables, dict) else []
    return next((value for value in values if isinstance(value, bool)), None)
