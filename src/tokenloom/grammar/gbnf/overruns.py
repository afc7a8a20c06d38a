"""Finds the lexemes with which a greedy lexer could miss a valid text."""

from collections import defaultdict

from tokenloom.grammar import charset, regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.charset import Charset
from tokenloom.grammar.derivatives import Derivatives
from tokenloom.grammar.gbnf.rules import Item, Rules, Symbol, in_order_of_use
from tokenloom.grammar.regex import Kind, Regex

_LONGEST_COUNTED = 4


class Overruns:
    """B *overruns* A if some match of A, and a character that may follow A, together begin a match of B.

    The lexer then goes on with B, and forgets that A had ended. B may be A itself. Every pair is tried, whether or not
    the parser ever offers the two together, so some are found that do no harm.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._derivatives = Derivatives(budget)
        self._loosened: dict[Regex, Regex] = {}
        self._harmless: set[tuple[Regex, Charset, Regex]] = set()

    def find(self, rules: Rules) -> list[Regex]:
        """The lexemes that overrun some other, or themselves."""
        follow = self._follow_sets(rules)
        lexemes = [symbol for symbol in follow if isinstance(symbol, Regex) and symbol not in rules]
        first = {lexeme: self._derivatives.first_characters(lexeme) for lexeme in lexemes}
        culprits = []
        for longer in (lexeme for lexeme in lexemes if lexeme.parts):
            self._budget.spend(len(lexemes) // 2)
            rivals = (each for each in lexemes if follow[each] and charset.intersection(first[each], first[longer]))
            if any(self._overruns(longer, rival, follow[rival]) for rival in rivals):
                culprits.append(longer)
        return culprits

    def _overruns(self, longer: Regex, shorter: Regex, follow: Charset) -> bool:
        if (shorter, follow, longer) in self._harmless:
            return False
        not_empty = regex.both(self._loosen(shorter), regex.sequence(regex.ANY_CHARACTER, regex.ANY_TEXT))
        run_on = regex.sequence(not_empty, regex.chars(follow), regex.ANY_TEXT)
        if self._derivatives.example(regex.both(run_on, self._loosen(longer))) is not None:
            return True
        self._harmless.add((shorter, follow, longer))
        return False

    def _loosen(self, node: Regex) -> Regex:
        """A regex that matches at least as much, without the long counts that would each be a state to search."""
        if node not in self._loosened:
            self._budget.spend(1 + len(node.parts) // 8)
            parts = [self._loosen(part) for part in node.parts]
            if node.kind is Kind.REPEAT and (node.most or node.least) > _LONGEST_COUNTED:
                self._loosened[node] = regex.repeat(parts[0], min(node.least, 1))
            else:
                self._loosened[node] = regex.with_parts(node, parts)
        return self._loosened[node]

    def _follow_sets(self, rules: Rules) -> dict[Symbol, Charset]:
        """For each symbol, the characters that may come straight after it."""
        order = in_order_of_use(rules)
        starts = self._starts(rules, order)
        follow: dict[Symbol, Charset] = defaultdict(tuple)
        before = None
        while before != follow:
            before = dict(follow)
            for symbol in reversed(order):
                for items in rules[symbol]:
                    after = follow[symbol]
                    for item in reversed(items):
                        first, may_be_empty = self._start_of(item, starts)
                        again = () if item.most == 1 else first
                        follow[item.symbol] = charset.union(follow[item.symbol], after, again)
                        after = charset.union(first, after) if may_be_empty else first
        return follow

    def _starts(self, rules: Rules, order: list[Symbol]) -> dict[Symbol, tuple[Charset, bool]]:
        """For each rule, the characters with which it may begin, and whether it may be empty."""
        starts: dict[Symbol, tuple[Charset, bool]] = dict.fromkeys(order, ((), False))
        before = None
        while before != starts:
            before = dict(starts)
            for symbol in order:
                firsts = []
                may_be_empty = False
                for items in rules[symbol]:
                    for item in items:
                        first, may_be_skipped = self._start_of(item, starts)
                        firsts.append(first)
                        if not may_be_skipped:
                            break
                    else:
                        may_be_empty = True
                starts[symbol] = (charset.union(*firsts), may_be_empty)
        return starts

    def _start_of(self, item: Item, starts: dict[Symbol, tuple[Charset, bool]]) -> tuple[Charset, bool]:
        symbol = item.symbol
        if isinstance(symbol, Regex):
            first, may_be_empty = self._derivatives.first_characters(symbol), symbol.matches_empty
        else:
            first, may_be_empty = starts.get(symbol, ((), False))
        self._budget.spend(1 + len(first) // 8)
        return first, may_be_empty or item.least == 0
