"""The options themselves: type, range, default, other spellings and description."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tokenloom.options import values
from tokenloom.options.thinking import Effort, switch_in


@dataclass(frozen=True)
class OutputFormat:
    """A constraint on the answer. `param` is the field that it came from."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    strict: bool = field(default=True, compare=False)
    param: str = field(default="response_format", compare=False)


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool = False
    param: str = "tools"  # where its schema is in the request
    is_custom: bool = False  # a call gives one plain text, which the model writes as the argument `input`
    grammar: OutputFormat | None = None  # that text follows this, and is written with no escapes


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call a tool, and which."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # the tools that may be called; all of them if empty
    single: bool = False  # exactly one call, as when a request names the tool


@dataclass(frozen=True)
class ProcessorCall:
    """A processor that the operator loaded, by name; or, from Python only, the processor itself."""

    processor: str | Callable[..., Any]
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Spellings:
    """The request fields that set an option, in order of precedence, and the values that leave it unset."""

    names: tuple[str, ...]
    unset: tuple[int, ...] = ()


@dataclass(frozen=True)
class NeedsNoLogits:
    """Marks an option that still acts when a backend samples on its device, and the engine never sees the logits."""


def _as(*names: str, unset: tuple[int, ...] = ()) -> Spellings:
    return Spellings(names, unset)


_ELSEWHERE = _as()  # read by options.formats, options.tools or a wire protocol
_NO_LOGITS = NeedsNoLogits()

Strings = Annotated[tuple[Annotated[str, Field(max_length=values.LONGEST_STRING)], ...], values.STRINGS]
TokenIds = Annotated[tuple[int, ...], values.TOKEN_IDS]


class Options(BaseModel):
    """Everything that shapes an answer apart from its prompt. It is frozen, and travels whole."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    # How much to generate
    max_tokens: Annotated[
        int | None,
        _NO_LOGITS,
        _as(
            "max_completion_tokens",
            "max_tokens",
            "max_output_tokens",
            "n_predict",
            "max_new_tokens",
            "num_predict",
            unset=(-1,),
        ),
    ] = Field(default=None, ge=0)
    """The most tokens in each choice. Unset: 16 on /v1/completions, elsewhere the rest of the context."""
    min_tokens: Annotated[int, _as("min_tokens", "min_length"), _NO_LOGITS] = Field(default=0, ge=0)
    """End tokens and stops have no effect before this many tokens."""
    n: Annotated[int, _as("n", "n_cmpl"), _NO_LOGITS] = Field(default=1, ge=1)
    """Choices for each prompt."""
    stop: Annotated[Strings, _as("stop", "stop_sequences", "stopping_strings"), _NO_LOGITS] = ()
    """Strings that end the answer."""
    stop_token_ids: Annotated[TokenIds, _NO_LOGITS] = ()
    """Tokens that end the answer."""
    include_stop_str_in_output: Annotated[bool, _as("include_stop_str_in_output", "no_stop_trim"), _NO_LOGITS] = False
    """Keep the stop string or stop token in the text."""
    ignore_eos: Annotated[bool, _as("ignore_eos", "ban_eos_token"), _NO_LOGITS] = False
    """Go on past the model's end token."""
    skip_special_tokens: Annotated[bool, _NO_LOGITS] = True
    """Leave control tokens out of the text."""

    # The draw
    seed: Annotated[int | None, _as("seed", "sampler_seed", unset=(-1,)), _NO_LOGITS] = None
    """Makes the answer repeatable."""
    temperature: Annotated[float, _NO_LOGITS] = Field(default=1.0, ge=0, le=100)
    """Divides the logits. 0 always takes the likeliest token."""
    temperature_last: bool = False
    """Apply the temperature after truncation, not before."""
    dynatemp_range: float = Field(default=0.0, ge=0, le=100)
    """Moves the temperature down or up by as much as this, as the entropy is low or high."""
    dynatemp_exponent: float = Field(default=1.0, ge=0, le=100)
    """The power of the relative entropy in that move."""
    top_n_sigma: Annotated[float, _as("top_n_sigma", "nsigma", unset=(-1,))] = Field(default=0.0, ge=0, le=1000)
    """Keep logits within this many standard deviations of the highest. 0 is off."""
    top_k: Annotated[int, values.NONE_FOR_MINUS_ONE, _NO_LOGITS] = Field(default=0, ge=0)
    """Keep this many of the likeliest tokens. 0 or -1 is off."""
    tfs: Annotated[float, _as("tfs", "tfs_z")] = Field(default=1.0, ge=0, le=1)
    """Tail-free sampling: cut where the sorted probabilities have bent by this share of their total bend."""
    typical_p: Annotated[float, _as("typical_p", "typical")] = Field(default=1.0, ge=0, le=1)
    """Keep this much probability, from the tokens whose surprise is nearest the entropy."""
    top_p: Annotated[float, _NO_LOGITS] = Field(default=1.0, ge=0, le=1)
    """Keep this much probability, from the likeliest token down."""
    min_p: Annotated[float, _NO_LOGITS] = Field(default=0.0, ge=0, le=1)
    """Keep tokens at least this likely, relative to the likeliest."""
    top_a: float = Field(default=0.0, ge=0, le=100)
    """Keep tokens whose probability is at least this times the square of the highest."""
    xtc_probability: float = Field(default=0.0, ge=0, le=1)
    """How often to exclude the top choices: all tokens above `xtc_threshold` but the least likely of them."""
    xtc_threshold: float = Field(default=0.1, ge=0, le=1)
    """The probability that makes a token a top choice."""
    mirostat: Annotated[int, _as("mirostat", "mirostat_mode")] = Field(default=0, ge=0, le=2)
    """Mirostat's version, which truncates last so as to hold the surprise near a target. 0 is off."""
    mirostat_tau: float = Field(default=5.0, ge=0, le=100)
    """That target, in bits."""
    mirostat_eta: float = Field(default=0.1, ge=0, le=100)
    """How fast mirostat corrects."""

    # Pushing tokens up and down
    logit_bias: Annotated[tuple[tuple[int | str, float | None], ...], values.BIASES, _NO_LOGITS] = ()
    """Added to the logits: an object or a list of pairs, by token id or by text. `false` bans."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from each token that the answer already has."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from a token for each time that the answer has it."""
    repetition_penalty: Annotated[float, _as("repetition_penalty", "repeat_penalty", "rep_pen")] = Field(
        default=1.0, ge=0.01, le=100
    )
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the answer."""
    repeat_last_n: Annotated[
        int | None,
        _as(
            "repeat_last_n",
            "penalty_range",
            "repetition_range",
            "repetition_penalty_range",
            "rep_pen_range",
            unset=(-1,),
        ),
    ] = Field(default=None, ge=0)
    """The presence, frequency and repetition penalties look back only this many tokens."""
    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    """DRY's penalty on a token that would extend a repeated run. 0 is off."""
    dry_base: float = Field(default=1.75, ge=1, le=100)
    """Multiplies that penalty for each further token of the run."""
    dry_allowed_length: int = Field(default=2, ge=1)
    """The shortest run that DRY penalizes extending."""
    dry_penalty_last_n: Annotated[int | None, _as("dry_penalty_last_n", "dry_range", unset=(-1,))] = Field(
        default=None, ge=0
    )
    """DRY looks back only this many tokens."""
    dry_sequence_breakers: Annotated[Strings, values.JSON_TEXT] = Field(default=("\n", ":", '"', "*"), max_length=64)
    """A run never reaches across a token that holds one of these."""
    allowed_token_ids: Annotated[TokenIds, _as("allowed_token_ids", "allowed_tokens")] = ()
    """Only these tokens may be drawn."""
    banned_tokens: Annotated[TokenIds, _as("banned_tokens", "custom_token_bans"), _NO_LOGITS] = ()
    """These tokens are never drawn."""
    banned_strings: Annotated[Strings, _as("banned_strings", "bad_words")] = ()
    """These strings never appear, under any tokenization, unless a constraint forces them. Case matters."""
    logits_processors: Annotated[tuple[InstanceOf[ProcessorCall], ...], _ELSEWHERE] = Field(default=(), max_length=32)
    """Processors that the operator loaded: `[{"name": ..., "args": {...}}]`."""

    # Logprobs
    logprobs: Annotated[int | None, _ELSEWHERE] = Field(default=None, ge=0)
    """Report each token's logprob. In chat `true`, with `top_logprobs` alternatives; on completions their number."""
    logprobs_mode: Annotated[Literal["raw", "processed"], values.LOGPROBS_MODE] = "raw"
    """`raw` is the model's own distribution; `processed` is the one that was drawn from."""
    prompt_logprobs: int | None = Field(default=None, ge=0)
    """Score the prompt too, with this many alternatives."""
    echo: Annotated[bool, _NO_LOGITS] = False
    """On completions: put the prompt, and with `logprobs` its scores, before the answer."""

    # Structure
    output_format: Annotated[InstanceOf[OutputFormat] | None, _ELSEWHERE] = None
    """A JSON schema, regex, choice or grammar, in any of the spellings in structured-output.md."""
    close_json: bool = False
    """Steer a constrained answer so that it closes validly within `max_tokens`."""
    tools: Annotated[tuple[InstanceOf[Tool], ...], _ELSEWHERE] = ()
    """Functions that the model may call. The older `functions` works too."""
    tool_choice: Annotated[InstanceOf[ToolChoice], _ELSEWHERE] = ToolChoice()
    """`auto`, `none`, `required`, a named tool, or `allowed_tools`. The older `function_call` works too."""
    parallel_tool_calls: bool = True
    """Allow several calls in one answer."""

    # The chat template
    enable_thinking: Annotated[bool | None, _NO_LOGITS] = None
    """Turns thinking on or off, in whatever way the template takes. `think`, `thinking` and `reasoning` work too."""
    reasoning_effort: Annotated[Effort | None, _NO_LOGITS] = None
    """The template gets the nearest effort that it takes. If it takes none, this sets the thinking budget."""
    thinking_token_budget: Annotated[
        int | None, _as("thinking_token_budget", "reasoning_budget", "reasoning_budget_tokens", unset=(-1,))
    ] = Field(default=None, ge=0)
    """Reasoning is closed after this many tokens."""
    chat_template_kwargs: Annotated[dict[str, Any], _as("chat_template_kwargs", "template_vars"), _NO_LOGITS] = Field(
        default_factory=dict
    )
    """Variables for the template."""
    add_generation_prompt: Annotated[bool, _NO_LOGITS] = True
    """End the prompt with the opening of the assistant's turn."""
    continue_final_message: Annotated[bool, _NO_LOGITS] = False
    """Continue the last message instead of starting a new one."""

    # Speed and sharing, which never change the answer
    prediction: Annotated[str | None, values.PREDICTION, _NO_LOGITS] = None
    """Text that the answer is expected to repeat; it is checked many tokens at a time."""
    cache_salt: Annotated[str | None, _NO_LOGITS] = None
    """Share cached prompts only with requests that have the same salt."""
    priority: Annotated[int, _NO_LOGITS] = Field(default=0, ge=-(2**31), lt=2**31)
    """Lower runs first."""

    @property
    def thinks(self) -> bool | None:
        """Whether the model is asked to think. None leaves it to the template."""
        if self.thinking_token_budget == 0:
            return False
        by_effort = None if self.reasoning_effort is None else self.reasoning_effort != "none"
        said = (self.enable_thinking, switch_in(self.chat_template_kwargs), by_effort)
        return next((each for each in said if each is not None), None)

    @property
    def prompt_alternatives(self) -> int | None:
        """How many alternatives each token of a prompt gets. None if prompts are not scored."""
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in wanted if count is not None), default=None)

    def needs_logits(self) -> bool:
        """Whether some option is set that only the engine's own sampler can honour."""
        for name in self.model_fields_set:
            declared = Options.model_fields[name]
            if _NO_LOGITS not in declared.metadata and getattr(self, name) != declared.default:
                return True
        return False
