"""Which members an object may have, and in what order. How each is written is up to the caller."""

from collections.abc import Callable

from tokenloom.grammar.lark import Lark, times
from tokenloom.grammar.regex import Regex
from tokenloom.grammar.schema.shapes import Span
from tokenloom.grammar.schema.values import NUM_UNIQUE_BITS, Members, Value

_COUNT = "[0:16]"  # the bits of a rule's parameter that count members


class MemberRules:
    """`member` gives the grammar of one member, from its name, or a regex for its name, and its value."""

    def __init__(self, lark: Lark, member: Callable[[str | Regex, Value], str], separator: str) -> None:
        self._lark = lark
        self._member = member
        self._separator = separator

    def of(self, members: Members, any_order: bool) -> str:
        """All that stands between the braces. With too many names, or a bound on their number, the order is fixed."""
        named = {name: self._member(name, value) for name, value in members.named.items()}
        free = [self._member(each.names, each.value) for each in members.unnamed]
        unnamed = self._lark.rule(*free) if free else ""
        count = members.count
        has_most = count.most is not None and (bool(unnamed) or count.most < len(named))
        if has_most or count.least > max(len(members.required), 1):
            return self._counted(members, named, unnamed)
        if not named and not unnamed:
            return ""
        if any_order and 0 < len(named) <= NUM_UNIQUE_BITS:
            some = self._in_any_order(named, members.required, unnamed)
        else:
            some = self._in_order(named, members.required, unnamed)
        return some if members.required or count.least else f"{some}?"

    def _in_order(self, named: dict[str, str], required: frozenset[str], unnamed: str) -> str:
        """At least one. It is built from the end: `first` is for when nothing has come yet, and `later` otherwise."""
        lark = self._lark
        later = f"({self._separator} {unnamed})*" if unnamed else ""
        first = lark.rule(f"{unnamed} {later}") if unnamed else ""
        for name, member in reversed(named.items()):
            if name in required:
                first = lark.rule(f"{member} {later}")
                later = lark.rule(f"{self._separator} {first}")
            else:
                given = lark.rule(f"{member} {later}")
                first = lark.rule(given, first) if first else given
                later = lark.rule(f"{self._separator} {given}", later)
        return first

    def _in_any_order(self, named: dict[str, str], required: frozenset[str], unnamed: str) -> str:
        """At least one, and each at most once."""
        order = sorted(named, key=lambda name: name not in required)
        is_complete = f"is_ones([0:{len(required)}])" if required else "true"
        return each_once(self._lark, [named[name] for name in order], self._separator, is_complete, free=unnamed)

    def _counted(self, members: Members, named: dict[str, str], unnamed: str) -> str:
        """In order, and never taking or skipping a member if the count could then not be met."""
        lark = self._lark
        count = members.count
        separator = ""
        if self._separator:
            separator = f"{lark.new_name()}::_"
            lark.define(separator, f'"" %if eq({_COUNT}, 0)', f"{self._separator} %if gt({_COUNT}, 0)")
        rest = self._counted_unnamed(members, unnamed, separator)
        num_possible = len({each.group for each in members.distinct})  # after this member
        num_required = 0
        for name, member in reversed(named.items()):
            room = Span(0, None if count.most is None else count.most - num_required - 1)
            ways = [] if room.is_empty else [f"{separator} {member} {rest}::incr({_COUNT}) %if {_within(room)}"]
            if name not in members.required:
                ways.append(f"{rest}::_ %if {_within(Span(max(count.least - num_possible, 0)))}")
            rest = lark.new_name()
            lark.define(f"{rest}::_", *ways)
            num_possible += 1
            num_required += name in members.required
        return lark.rule(f"{rest}::0x0")

    def _counted_unnamed(self, members: Members, unnamed: str, separator: str) -> str:
        lark = self._lark
        count = members.count
        groups: dict[int, list[str]] = {}
        for each in members.distinct if count.least else ():
            groups.setdefault(each.group, []).append(self._member(each.names, each.value))
        options = [lark.rule(*group) for group in groups.values()]

        name = lark.new_name()
        ways = [f'"" %if {_within(Span(count.least))}']
        further = ""
        if unnamed and count.least != count.most:
            room = Span(count.least, None if count.most is None else count.most - 1)
            ways.append(f"{separator} {unnamed} {name}::incr({_COUNT}) %if {_within(room)}")
            further = f"({self._separator} {unnamed}){times(0, count.most and count.most - count.least)}"
        for missing in range(1, min(len(options), count.least) + 1):
            enough = each_once(
                lark, options, self._separator, f"bit_count_ge(_, {missing})", f"bit_count_lt(_, {missing})"
            )
            ways.append(f"{separator} {enough} {further} %if eq({_COUNT}, {count.least - missing})")
        lark.define(f"{name}::_", *ways)
        return name


def each_once(
    lark: Lark, options: list[str], separator: str, may_end: str, may_go_on: str = "true", free: str = ""
) -> str:
    """One or more of the options, in any order. The conditions see a bit for each that has come. `free` may repeat."""
    pick = lark.new_name()
    rest = lark.new_name()
    picks = [f"{option} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, option in enumerate(options)]
    if free:
        picks.append(f"{free} {rest}::_")
    else:
        may_go_on = f"and({may_go_on}, not(is_ones([0:{len(options)}])))"
    lark.define(f"{pick}::_", *picks)
    lark.define(f"{rest}::_", f'"" %if {may_end}', f"{separator} {pick}::_ %if {may_go_on}")
    return lark.rule(f"{pick}::0x0")


def _within(span: Span) -> str:
    at_least = f"ge({_COUNT}, {span.least})"
    return at_least if span.most is None else f"and({at_least}, le({_COUNT}, {span.most}))"
