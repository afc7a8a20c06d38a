"""How a model marks its thinking."""

from dataclasses import dataclass, replace

MOST_NEWLINES_AFTER = 2  # between the thinking and the answer


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's thinking, and where a prompt has left it."""

    opening: str
    closing: str
    opened: bool = False  # the prompt has opened it already; otherwise the answer may begin by doing so

    def after(self, turn: str) -> "Thinking | None":
        """The state in which this start of the assistant's turn leaves things. None if the thinking is over."""
        if turn.rfind(self.opening) > turn.rfind(self.closing):
            return replace(self, opened=True)
        return None if self.closing in turn else self


STYLES = {"think": Thinking("<think>", "</think>"), "mistral": Thinking("[THINK]", "[/THINK]")}

# Tokens of thinking for each effort, where the template has no notion of effort.
BUDGETS = {"none": 0, "minimal": 128, "low": 1024, "medium": 4096}


def detect(template: str) -> Thinking | None:
    return next((style for style in STYLES.values() if style.opening in template or style.closing in template), None)
