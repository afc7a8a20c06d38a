"""A position in a compiled grammar. llguidance reports an error by allowing only the end token; here it raises."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from tokenloom.decoding.logits import Mask
from tokenloom.errors import RequestError

_REGEX_FAULT = re.compile(r"regex parse error:\n {4}(.*)\n {4}( *\^.*)\nerror: (.*)")


class Grammar:
    """An answer has to follow one of several alternatives, such as a schema and a tool call, each with a matcher.

    A grammar and its copies share a lexer, which builds its states as they are needed and has a limit on them. So
    they belong to one request, and are used by one thread at a time.
    """

    def __init__(self, matchers: Sequence[LLMatcher], words: int, param: str) -> None:
        self._matchers = list(matchers)
        self._words = words  # in a mask
        self._param = param
        self._mask: Mask | None = None
        self._check()

    def copy(self) -> "Grammar":
        twin = Grammar([matcher.deep_copy() for matcher in self._matchers], self._words, self._param)
        twin._mask = self._mask
        return twin

    @property
    def may_end(self) -> bool:
        return any(matcher.is_accepting() for matcher in self._matchers)

    @property
    def must_end(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers)

    def mask(self) -> Mask:
        if self._mask is None:
            masks = [np.frombuffer(matcher.compute_bitmask(), np.uint32, self._words) for matcher in self._matchers]
            self._check()
            self._mask = masks[0] if len(masks) == 1 else np.bitwise_or.reduce(masks)
        return self._mask

    def advance(self, tokens: list[int]) -> None:
        if len(self._matchers) > 1:
            alive = [matcher for matcher in self._matchers if matcher.validate_tokens(tokens) == len(tokens)]
            self._matchers = alive or self._matchers
        for matcher in self._matchers:
            matcher.consume_tokens(tokens)
        self._mask = None
        self._check()

    def count_valid(self, tokens: list[int]) -> int:
        """How many of these could come next, in any tokenization. It does not advance."""
        return max(matcher.validate_tokens(tokens) for matcher in self._matchers)

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next. The last forced bytes are left out if a token could reach past them."""
        tokens = self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else []
        self._check()
        return tokens

    def forced_bytes(self) -> bytes:
        return self._matchers[0].compute_ff_bytes() if len(self._matchers) == 1 else b""

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise RequestError(
                    f"{self._param} cannot be followed: {_cause(matcher.get_error())}", self._param, "grammar_error"
                )


def _cause(error: str) -> str:
    """The gist of one of llguidance's messages."""
    if found := _REGEX_FAULT.search(error):  # it points at the place in lines of their own, and then again in Lark
        pattern, pointer, fault = found.groups()
        return f"{fault}, at character {pointer.index('^') + 1} of {pattern[:200]}"
    return re.sub(r"\s+", " ", error.partition("while processing")[0]).strip()[:400]
