"""Answers questions about a regex by Brzozowski's derivatives: what is left to match after one character."""

import heapq
import string

from tokenloom.grammar import charset, regex
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.charset import Charset
from tokenloom.grammar.regex import Kind, Regex

_PLAINEST = string.ascii_lowercase + string.digits + string.ascii_uppercase + "-_. " + string.punctuation


class Derivatives:
    """It remembers what it has derived, and belongs to one thread. It raises TooIntricate when the budget is spent."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._derived: dict[tuple[Regex, str], Regex] = {}
        self._first: dict[Regex, frozenset[Charset]] = {}
        self._samples: dict[frozenset[Charset], list[str]] = {}

    def matches(self, node: Regex, text: str) -> bool:
        self._budget.spend(1 + len(text) // 8)
        for character in text:
            if node is regex.NO_TEXT or node is regex.ANY_TEXT:
                break
            node = self._after(node, character)
        return node.matches_empty

    def example(self, node: Regex) -> str | None:
        """One of the shortest texts that it matches, or None if it matches none. The search is A*."""
        frontier = [(node.min_length, 0, "", node)]  # no two have the same text, so nodes are never compared
        seen = {node}
        while frontier:
            _, _, text, node = heapq.heappop(frontier)
            if node.matches_empty:
                return text
            for character in self._distinct_characters(node):
                self._budget.spend(1, len(text))
                rest = self._after(node, character)
                if rest is not regex.NO_TEXT and rest not in seen:
                    seen.add(rest)
                    longer = text + character
                    heapq.heappush(frontier, (len(longer) + rest.min_length, -len(longer), longer, rest))
        return None

    def first_characters(self, node: Regex) -> Charset:
        """Those with which a match can begin, if the regex has no intersection or complement."""
        return charset.union(*self._first_sets(node))

    def _after(self, node: Regex, character: str) -> Regex:
        if (node, character) not in self._derived:
            self._budget.spend(1 + len(node.parts) // 2)
            self._derived[node, character] = self._derive(node, character)
        return self._derived[node, character]

    def _derive(self, node: Regex, character: str) -> Regex:
        if node.kind is Kind.CHARS:
            return regex.EMPTY_TEXT if charset.contains(node.characters, character) else regex.NO_TEXT
        if node.kind is Kind.REPEAT:
            most = None if node.most is None else node.most - 1
            rest = regex.repeat(node.parts[0], max(node.least - 1, 0), most)
            return regex.sequence(self._after(node.parts[0], character), rest)
        if node.kind is Kind.SEQUENCE:
            ways = []
            for index, part in enumerate(_leading_parts(node)):
                self._budget.spend(len(node.parts) // 8)
                ways.append(regex.sequence(self._after(part, character), *node.parts[index + 1 :]))
            return regex.either(*ways)
        return regex.with_parts(node, [self._after(part, character) for part in node.parts])

    def _first_sets(self, node: Regex) -> frozenset[Charset]:
        """The sets against which the next character is tested."""
        if node not in self._first:
            self._budget.spend(1 + len(node.parts) // 8)
            own = [node.characters] if node.kind is Kind.CHARS else []
            self._first[node] = frozenset(own).union(*map(self._first_sets, _leading_parts(node)))
        return self._first[node]

    def _distinct_characters(self, node: Regex) -> list[str]:
        """One character from each class of those that have the same derivative."""
        sets = self._first_sets(node)
        if sets not in self._samples:
            classes = [charset.EVERY]
            for each in sorted(sets):
                self._budget.spend(len(classes) + (len(each) * len(classes) + sum(map(len, classes))) // 16)
                others = charset.complement(each)
                halves = (charset.intersection(known, side) for known in classes for side in (each, others))
                classes = [half for half in halves if half]
            self._samples[sets] = [_plainest(each) for each in classes]
        return self._samples[sets]


def _leading_parts(node: Regex) -> tuple[Regex, ...]:
    """The parts that may match the first character."""
    if node.kind is Kind.SEQUENCE:
        for index, part in enumerate(node.parts):
            if not part.matches_empty:
                return node.parts[: index + 1]
    return node.parts


def _plainest(characters: Charset) -> str:
    low, high = characters[0]
    if low == high and len(characters) == 1:
        return chr(low)
    return next((each for each in _PLAINEST if charset.contains(characters, each)), chr(low))
