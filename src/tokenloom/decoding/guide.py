"""All that constrains one choice: its grammar, its thinking budget and its duty to close in time."""

import copy
from dataclasses import dataclass, field

from tokenloom.chat.formats import Thinking
from tokenloom.decoding.closing import Closer
from tokenloom.decoding.grammar import Grammar
from tokenloom.decoding.logits import Mask
from tokenloom.decoding.thinking import ThinkingState
from tokenloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Constraints:
    """What a request's choices have in common. Its grammar stays at the start."""

    grammar: Grammar | None = None
    thinking: Thinking | None = None
    thinking_budget: int | None = None
    closer: Closer | None = None
    shortest: list[int] = field(default_factory=list)  # a whole answer that fits, if there is a closer


class Guide:
    """Its state is a function of the tokens that were drawn, so a copy can be brought up to date by replay."""

    def __init__(self, constraints: Constraints, tokenizer: Tokenizer, remaining_tokens: int) -> None:
        self.remaining_tokens = remaining_tokens  # tokens that the answer may still have
        self.thinking = ThinkingState(constraints.thinking, constraints.thinking_budget)
        self._tokenizer = tokenizer
        self._grammar = constraints.grammar and constraints.grammar.copy()
        self._closer = constraints.closer
        self._plan = constraints.shortest
        self._must_close = False

    def copy(self) -> "Guide":
        twin = copy.copy(self)
        twin.thinking = copy.copy(self.thinking)
        twin._grammar = self._grammar and self._grammar.copy()
        return twin

    def mask(self) -> Mask | None:
        """The tokens that may come next, or None for all."""
        return self._grammar.mask() if self._grammar else None

    def accept(self, token: int) -> bool:
        """Advances by a token that the mask allows; unless it would leave no way to close, which is then forced."""
        grammar = self._grammar
        if grammar is not None and token in self._tokenizer.end_tokens:
            self.remaining_tokens = 0
            return True
        if grammar is not None and self._closer is not None:
            plan = self._closer.after(grammar, token, self._plan, self.remaining_tokens - 1)
            if plan is None:
                self._must_close = True
                return False
            self._plan = plan
        if grammar is not None:
            grammar.advance([token])
        self.thinking.advance(self._tokenizer.vocabulary.data[token])
        self.remaining_tokens -= 1
        return True

    def take_forced(self) -> list[int]:
        """Advances over the tokens about which there is no choice, and returns them."""
        taken: list[int] = []
        while self.remaining_tokens and not self._must_close and (tokens := self._forced()):
            for token in tokens[: self.remaining_tokens]:
                if not self.accept(token):
                    break
                taken.append(token)
        if self._must_close and self.remaining_tokens:
            taken += self._plan
            self.remaining_tokens = 0
        return taken

    def likely(self) -> list[int]:
        """The usual spelling of bytes that are forced but whose tokens are not."""
        data = self._grammar.forced_bytes() if self._grammar else b""
        return self._tokenizer.encode_bytes(data) if data else []

    def possible(self, draft_tokens: list[int]) -> list[int]:
        """As many of the drafts as the grammar allows."""
        return (
            draft_tokens[: self._grammar.count_valid(draft_tokens)] if self._grammar and draft_tokens else draft_tokens
        )

    def _forced(self) -> list[int]:
        if marker := self.thinking.overdue():
            return self._tokenizer.encode_fragment(marker)
        if self._grammar is None:
            return []
        return list(self._tokenizer.end_tokens[:1]) if self._grammar.must_end else self._grammar.forced_tokens()
