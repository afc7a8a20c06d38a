"""The two kinds of input. `param` is the field that an error about one should name."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.chat.messages import Message


@dataclass(frozen=True)
class Conversation:
    """Messages for the chat template."""

    messages: Sequence[Message]
    param: str = "messages"


@dataclass(frozen=True)
class RawPrompt:
    """A prompt as it is to be fed, control tokens and all."""

    content: str | list[int]
    add_special_tokens: bool = True
    param: str = "prompt"
