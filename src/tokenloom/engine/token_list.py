"""A sequence's tokens."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class TokenList:
    """A prompt, which all the choices of a request share and nobody changes, and then one choice's own output."""

    prompt: list[int]
    output: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def slice(self, start: int, stop: int) -> list[int]:
        size = len(self.prompt)
        return self.prompt[start:stop] + self.output[max(start - size, 0) : max(stop - size, 0)]

    def common_length(self, other: "TokenList") -> int:
        if self.prompt is other.prompt:
            return len(self.prompt) + common_length(self.output, other.output)
        return common_length(self.prompt + self.output, other.prompt + other.output)

    def begins_like(self, other: "TokenList", length: int) -> bool:
        if self.prompt is other.prompt and length <= len(self.prompt):
            return True
        # The last token first, since most pairs differ there and the rest takes long to compare.
        if self.slice(length - 1, length) != other.slice(length - 1, length):
            return False
        return self.slice(0, length) == other.slice(0, length)


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens two lists begin with alike."""
    if first == second:
        return len(first)
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))
