"""A request that has passed every check, as its choices see it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property

from tokenloom.decoding.guide import Constraints
from tokenloom.decoding.processors import Processors
from tokenloom.decoding.rules import TokenRules
from tokenloom.events import Token
from tokenloom.options import Options
from tokenloom.text.parser import ReplyLayout
from tokenloom.text.tokenizer import Tokenizer

# The options that a backend's own sampling honours, and those that have nothing to do with logits.
_PLAIN = {
    *(
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "seed",
        "max_tokens",
        "n",
        "stop",
        "stop_token_ids",
        "ignore_eos",
        "echo",
    ),
    *("include_stop_str_in_output", "skip_special_tokens", "chat_template_kwargs", "reasoning_effort", "prediction"),
    *("add_generation_prompt", "continue_final_message", "cache_salt", "priority"),
}


@dataclass(frozen=True)
class Request:
    options: Options
    tokenizer: Tokenizer
    rules: TokenRules
    layout: ReplyLayout
    constraints: Constraints
    make_processors: Callable[[int], Processors]  # for a prompt of this length
    prediction: list[int]
    owner: Hashable
    lora_id: int
    speculation: bool

    @property
    def scope(self) -> Hashable:
        return self.owner, self.lora_id, self.options.cache_salt

    @cached_property
    def is_plain(self) -> bool:
        """Whether its tokens can be drawn without the engine seeing any logits."""
        options, neutral = self.options, Options()
        is_free = self.constraints.grammar is None and self.constraints.thinking_budget is None
        return is_free and all(
            getattr(options, name) == getattr(neutral, name) for name in Options.model_fields.keys() - _PLAIN
        )

    @property
    def prompt_alternatives(self) -> int | None:
        """How many alternatives each token of a prompt gets. None if prompts are not scored."""
        options = self.options
        wanted = (options.prompt_logprobs, options.logprobs if options.echo else None)
        return max((count for count in wanted if count is not None), default=None)


@dataclass
class EncodedPrompt:
    """One prompt. Its first choice scores it, if that is wanted, while the others wait."""

    tokens: list[int]
    remaining_tokens: int  # for each answer
    text: str = ""  # if it is to be echoed
    offsets: list[int] = field(default_factory=list)  # if it is to be scored
    scores: list[Token] = field(default_factory=list)
