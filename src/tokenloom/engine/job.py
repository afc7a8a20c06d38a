"""A request that has passed every check, as its choices see it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tokenloom.decoding.guide import Constraints
from tokenloom.decoding.processors import Processors
from tokenloom.decoding.rules import TokenRules
from tokenloom.events import Token
from tokenloom.options import Options
from tokenloom.text.parser import Layout
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    options: Options
    tokenizer: Tokenizer
    rules: TokenRules
    layout: Layout
    constraints: Constraints
    make_processors: Callable[[int], Processors]  # for a prompt of this length
    prediction: list[int]
    owner: Hashable
    scope: Hashable
    guessing: bool

    @property
    def prompt_alternatives(self) -> int | None:
        """How many alternatives each token of a prompt gets. None if prompts are not scored."""
        options = self.options
        wanted = (options.prompt_logprobs, options.logprobs if options.echo else None)
        return max((count for count in wanted if count is not None), default=None)


@dataclass
class JobPrompt:
    """One prompt. Its first choice scores it, if that is wanted, while the others wait."""

    tokens: list[int]
    room: int  # for each answer
    text: str = ""  # if it is to be echoed
    offsets: list[int] = field(default_factory=list)  # if it is to be scored
    scores: list[Token] = field(default_factory=list)
