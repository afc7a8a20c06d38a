"""A grammar as plain data."""

from typing import NamedTuple

from tokenloom.grammar.regex import Regex

ROOT = "root"


class GbnfError(Exception):
    """What is wrong with a grammar."""


class TokenSet(NamedTuple):
    """One token, or any token but that one."""

    token: int
    is_negated: bool


Symbol = str | Regex | TokenSet  # a string names a rule


class Item(NamedTuple):
    """A symbol, and how often it comes."""

    symbol: Symbol
    least: int = 1
    most: int | None = 1

    @property
    def is_once(self) -> bool:
        return self.least == self.most == 1


Alternatives = list[list[Item]]
Rules = dict[Symbol, Alternatives]  # a regex that has a rule here is matched through that rule, not as one lexeme


def in_order_of_use(rules: Rules) -> list[Symbol]:
    """The rules that the root reaches. Each comes after those that it uses, unless they use it in turn."""
    order: list[Symbol] = []
    seen: set[Symbol] = set()
    pending: list[tuple[Symbol, bool]] = [(ROOT, False)]
    while pending:
        symbol, is_done = pending.pop()
        if is_done:
            order.append(symbol)
        elif symbol not in seen and symbol in rules:
            seen.add(symbol)
            pending.append((symbol, True))
            pending += [(item.symbol, False) for items in rules[symbol] for item in items]
    return order
