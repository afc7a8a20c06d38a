"""Decides which parts of a grammar llguidance's lexer matches, and which its parser does.

GBNF has no lexer: it matches character by character. Doing that in llguidance is exact, but many times slower than one
regex. So all that is regular is first joined into lexemes. Then any lexeme is split again that could run on into what
follows, as `[a-z.]+` does before `"."`.
"""

import itertools

from tokenloom.grammar import regex
from tokenloom.grammar.budget import Budget, TooIntricate
from tokenloom.grammar.gbnf.overruns import Overruns
from tokenloom.grammar.gbnf.rules import ROOT, Alternatives, GbnfError, Item, Rules, Symbol, in_order_of_use
from tokenloom.grammar.regex import Kind, Regex

_DEEPEST = 40  # of a regex that is made a part of others
_STEPS_FOR_OVERRUNS = 300_000


def choose_lexemes(rules: Rules, budget: Budget) -> Rules:
    """An equal grammar, which a greedy lexer cannot misread."""
    rules = _with_runs_kept_whole(_joined(_without_dead_ends(rules, budget), budget), budget)
    overruns = Overruns(Budget(_STEPS_FOR_OVERRUNS))
    try:
        while culprits := overruns.find(rules):
            rules |= {lexeme: _split(lexeme) for lexeme in culprits}
    except TooIntricate:  # single characters are always safe
        pending = [item.symbol for alternatives in rules.values() for items in alternatives for item in items]
        while pending:
            budget.spend(1)
            symbol = pending.pop()
            if isinstance(symbol, Regex) and symbol.parts and symbol not in rules:
                rules[symbol] = _split(symbol)
                pending += [item.symbol for items in rules[symbol] for item in items]
    return rules


def _without_dead_ends(rules: Rules, budget: Budget) -> Rules:
    """Drops the alternatives that match no text, since an answer that entered one could never end."""
    order = in_order_of_use(rules)
    dead: set[Symbol] = {*order, regex.NO_TEXT}

    def alive(symbol: Symbol) -> Alternatives:
        budget.spend(1 + sum(map(len, rules[symbol])) // 4)
        possible = (items for items in rules[symbol] if not any(item.least and item.symbol in dead for item in items))
        return [[item for item in items if item.symbol not in dead] for items in possible]

    num_dead = 0
    while num_dead != len(dead):
        num_dead = len(dead)
        for symbol in order:
            if symbol in dead and alive(symbol):
                dead.remove(symbol)
    if ROOT in dead:
        raise GbnfError("no text matches it")
    return {symbol: alive(symbol) for symbol in order if symbol not in dead}


def _joined(rules: Rules, budget: Budget) -> Rules:
    regular: dict[Symbol, Regex] = {}
    joined: Rules = {}
    for symbol in in_order_of_use(rules):
        budget.spend(sum(map(len, rules[symbol])))
        alternatives = [_join_runs(items, regular) for items in rules[symbol]]
        loop = _as_loop(symbol, alternatives, joined, regular)
        if loop is not None:
            alternatives = [[Item(loop)]]
        whole = [node for node in map(_as_regex, alternatives) if node is not None]
        joined[symbol] = [items for items in alternatives if _as_regex(items) is None]
        if whole:
            lexeme = regex.either(*whole)
            if not joined[symbol] and lexeme.depth <= _DEEPEST:
                regular[symbol] = lexeme
            joined[symbol].append([Item(lexeme)])
    return {symbol: joined[symbol] for symbol in in_order_of_use(joined)}


def _with_runs_kept_whole(rules: Rules, budget: Budget) -> Rules:
    """Writes `(text | other)*` as `text* (other text*)*`, where `text` is regular and so `text*` is one lexeme.

    A `text` such as `[^<]+` could run on into the next. It would have to be split, and the parser would then try every
    place at which to cut it.
    """
    added: Rules = {}

    def rewritten(item: Item) -> Item:
        alternatives = rules.get(item.symbol, []) if item.most is None and item.least <= 1 else []
        budget.spend(1 + len(alternatives))
        lexeme = _as_regex(alternatives[-1]) if len(alternatives) > 1 else None
        if lexeme is None:
            return item
        rounds, whole = f"({item.symbol} round)", f"({item.symbol} from {item.least})"
        added[rounds] = [[*items, Item(regex.repeat(lexeme))] for items in alternatives[:-1]]
        added[whole] = [[Item(regex.repeat(lexeme, 1)), Item(rounds, 0, None)], [Item(rounds, item.least, None)]]
        return Item(whole)

    changed = {symbol: [list(map(rewritten, items)) for items in rules[symbol]] for symbol in rules}
    changed |= added
    return {symbol: changed[symbol] for symbol in in_order_of_use(changed)}


def _join_runs(items: list[Item], regular: dict[Symbol, Regex]) -> list[Item]:
    inlined = [item._replace(symbol=regular.get(item.symbol, item.symbol)) for item in items]
    joined: list[Item] = []
    for _, group in itertools.groupby(inlined, key=lambda item: isinstance(item.symbol, Regex)):
        run = list(group)
        node = _as_regex(run)
        joined += run if node is None else [Item(node)]
    return joined


def _as_regex(items: list[Item]) -> Regex | None:
    parts = [regex.repeat(item.symbol, item.least, item.most) for item in items if isinstance(item.symbol, Regex)]
    return regex.sequence(*parts) if len(parts) == len(items) else None


def _as_loop(symbol: Symbol, alternatives: Alternatives, groups: Rules, regular: dict[Symbol, Regex]) -> Regex | None:
    """A rule that ends in itself, such as `ws ::= ([ \\n] ws)?`, as a regex. The parser would nest once a round."""
    rounds: list[Regex] = []
    exits: list[Regex] = []
    for items in _open_last_groups(alternatives, groups):
        items = _join_runs(items, regular)
        repeats = bool(items) and items[-1] == Item(symbol)
        node = _as_regex(items[:-1] if repeats else items)
        if node is None:
            return None
        (rounds if repeats else exits).append(node)
    return regex.sequence(regex.repeat(regex.either(*rounds)), regex.either(*exits)) if rounds else None


def _open_last_groups(alternatives: Alternatives, groups: Rules) -> Alternatives:
    """Writes `a (b | c)?` as `a | a b | a c`."""
    opened = []
    for items in alternatives:
        if not items or items[-1].most != 1 or len(items) > 2:
            opened.append(items)
            continue
        *before, last = items
        if last.least == 0:
            opened.append(before)
        opened += [before + inner for inner in groups.get(last.symbol, [[Item(last.symbol)]])]
    return opened


def _split(lexeme: Regex) -> Alternatives:
    if lexeme.kind is Kind.EITHER:
        return [[Item(part)] for part in lexeme.parts]
    if lexeme.kind is Kind.REPEAT:
        return [[Item(lexeme.parts[0], lexeme.least, lexeme.most)]]
    # Optional space at either end is the usual culprit. Taking off only that keeps a quoted string in one piece.
    parts = lexeme.parts
    if parts[-1].matches_empty:
        return [[Item(regex.sequence(*parts[:-1])), Item(parts[-1])]]
    if parts[0].matches_empty:
        return [[Item(parts[0]), Item(regex.sequence(*parts[1:]))]]
    return [[Item(part) for part in parts]]
