"""GBNF, llama.cpp's notation for grammars, with the meaning that it has there."""

import re
from collections.abc import Callable, Collection

from tokenloom.grammar.budget import Budget
from tokenloom.grammar.gbnf.lexemes import choose_lexemes
from tokenloom.grammar.gbnf.reader import GbnfReader
from tokenloom.grammar.gbnf.rules import ROOT, GbnfError, Item, Symbol, TokenSet
from tokenloom.grammar.lark import Lark, times
from tokenloom.grammar.regex import Regex

__all__ = ["GbnfError", "gbnf_to_lark", "is_gbnf"]

_FIRST_RULE = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]++\s*+::=")
_LEAST_STEPS = 100_000
_STEPS_PER_CHARACTER = 20


def is_gbnf(source: str) -> bool:
    """Lark, the other notation that a request may use, has no `::=`."""
    return _FIRST_RULE.match(source.removeprefix("\ufeff")) is not None


def gbnf_to_lark(source: str, token_named: Callable[[str], int | None], end_tokens: Collection[int]) -> str:
    """Raises GbnfError, TooIntricate or RecursionError."""
    budget = Budget(_LEAST_STEPS + _STEPS_PER_CHARACTER * len(source))
    rules = choose_lexemes(GbnfReader(source.removeprefix("\ufeff"), token_named, budget).read(), budget)
    lark = Lark(budget)
    names: dict[Symbol, str] = {symbol: lark.new_name() for symbol in rules}
    symbols = (item.symbol for alternatives in rules.values() for items in alternatives for item in items)
    named_tokens = sorted({symbol.token for symbol in symbols if isinstance(symbol, TokenSet)})

    def written(item: Item) -> str:
        symbol = item.symbol
        if isinstance(symbol, TokenSet) and symbol.is_negated:
            # llguidance gives a token to one set only, so sets must not overlap. Only the grammar ends an answer.
            others = [f"<[{token}]>" for token in named_tokens if token != symbol.token and token not in end_tokens]
            text = lark.rule(f"<[^{','.join(map(str, sorted({*named_tokens, *end_tokens})))}]>", *others)
        elif isinstance(symbol, TokenSet):
            text = f"<[{symbol.token}]>"
        elif isinstance(symbol, Regex) and symbol not in names:
            text = lark.lexeme(symbol)
        else:
            text = names[symbol]
        return text and text + times(item.least, item.most)

    for symbol, alternatives in rules.items():
        lark.define(names[symbol], *(" ".join(map(written, items)) for items in alternatives))
    return lark.text(names[ROOT])
