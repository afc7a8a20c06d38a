"""What the choices of a request have in common, once it has passed every check."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tokenloom._kernels import LogitKernels
from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding.guide import Constraints
from tokenloom.decoding.processors import Processors
from tokenloom.decoding.rules import TokenRules
from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.engine.prompt_images import PromptImages
from tokenloom.options import Options
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class GenerationParams:
    """A request's options, resolved against one model."""

    options: Options
    tokenizer: Tokenizer
    kernels: LogitKernels
    rules: TokenRules
    layout: ReplyLayout
    constraints: tuple[Constraints, ...]  # equal, but each with a lexer of its own; choices take them in turn
    make_processors: Callable[[int], Processors]  # for a prompt of this length
    prediction: list[int]
    owner: Hashable
    lora_id: int
    speculation: bool
    shares_prefixes: bool  # with other owners

    @property
    def scope(self) -> Hashable:
        """Prefixes are shared only between requests for which this is equal."""
        return None if self.shares_prefixes else self.owner, self.lora_id, self.options.cache_salt

    @cached_property
    def needs_logits(self) -> bool:
        """If not, a backend may draw the tokens on its device."""
        constraints = self.constraints[0]
        is_guided = constraints.grammar is not None or constraints.thinking_budget is not None
        return is_guided or bool(self.layout.banned) or self.rules.may_ban_everything or self.options.needs_logits()


@dataclass(frozen=True)
class EncodedPrompt:
    """One prompt, which its `n` choices share."""

    params: GenerationParams
    tokens: list[int]
    max_tokens: int  # in each answer
    text: str = ""  # if it is to be echoed
    offsets: list[int] | None = None  # if it is to be scored: where each token begins in the text
    checkpoints: Mapping[int, CheckpointReason] = field(default_factory=dict)  # where later prompts may part from it
    images: PromptImages | None = None

    @cached_property
    def keyed_tokens(self) -> list[int]:
        """As the scheduler and the prefix cache have them."""
        return self.images.keyed(self.tokens) if self.images else self.tokens
