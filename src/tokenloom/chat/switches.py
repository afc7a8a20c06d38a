"""The variables with which a template turns thinking on and off, and the efforts that it takes."""

import re
from dataclasses import dataclass
from typing import Any, get_args

from tokenloom.chat.messages import Message
from tokenloom.chat.probe import Prober
from tokenloom.options.thinking import Effort

EFFORTS: tuple[str, ...] = get_args(Effort)
# Tokens of thinking for each effort, where the template has no notion of effort.
BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}
BUDGET_VARIABLE = "thinking_budget"

_SWITCHES = (  # a variable, and its values for on and off
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_mode", "enabled", "disabled"),
    (BUDGET_VARIABLE, -1, 0),
)
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_SPELLINGS = {"none": ("none", "no_think")}
_USUAL_EFFORTS = ("low", "medium", "high")

Variables = dict[str, Any]


@dataclass(frozen=True)
class Switches:
    """Each is empty if the template has no such thing."""

    on: Variables
    off: Variables
    efforts: dict[str, Variables]  # but for none

    def variables(self, thinks: bool | None, effort: str | None) -> Variables:
        if thinks is False:
            return self.off
        chosen = self.efforts[nearest(effort, list(self.efforts))] if effort and self.efforts else {}
        return (self.on if thinks else {}) | chosen


def nearest(effort: str, accepted: list[str]) -> str:
    """Of two that are equally near, the higher."""
    return min(accepted, key=lambda each: (abs(EFFORTS.index(each) - EFFORTS.index(effort)), -EFFORTS.index(each)))


def find_switches(prober: Prober, question: list[Message]) -> Switches:
    on: Variables = {}
    off: Variables = {}
    for name, if_on, if_off in _SWITCHES:
        if name in prober.template.variables and name not in on:
            texts = {prober.render(question, {name: value}) for value in (if_on, if_off)}
            if len(texts) == 2 and None not in texts:
                on[name] = if_on
                off[name] = if_off
    efforts = _find_efforts(prober, question, on)
    none = efforts.pop("none", None)
    if none is not None and efforts and prober.render(question, on) == prober.render(question, on | none):
        on |= efforts[nearest("high", list(efforts))]  # it thinks only if it is given an effort
    if not off and efforts:
        off = none or efforts[nearest("none", list(efforts))]
    return Switches(on, off, efforts)


def _find_efforts(prober: Prober, question: list[Message], on: Variables) -> dict[str, Variables]:
    template = prober.template
    usual = prober.render(question, on)
    found: dict[str, Variables] = {
        effort: {f"{effort}_effort": True} for effort in _USUAL_EFFORTS if f"{effort}_effort" in template.variables
    }
    for name in [name for name in _EFFORT_VARIABLES if name in template.variables][:1]:
        quoted = set(re.findall(r"""["'](\w+)["']""", template.source))
        prints_any = "Zqeffort" in (prober.render(question, on | {name: "Zqeffort"}) or "")
        for effort in EFFORTS:
            for value in _SPELLINGS.get(effort, [effort]):
                is_known = value in quoted or (prints_any and effort in _USUAL_EFFORTS)
                if is_known and prober.render(question, on | {name: value}) is not None:
                    found[effort] = {name: value}
    # What it does unasked may be a level that it has no name for.
    if found and all(prober.render(question, on | variables) != usual for variables in found.values()):
        found.setdefault("medium" if "high" in found else "high", {})
    return found
