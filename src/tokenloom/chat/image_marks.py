"""Takes images through a chat template, which knows only text."""

import re
from collections.abc import Callable, Collection
from typing import Any

from tokenloom.chat.messages import Message
from tokenloom.chat.template import TemplateOverrun, TemplateRefusal
from tokenloom.text.shield import secret_digits

_NUMBER_DIGITS = 9


class ImageMarks:
    """In one conversation's messages, and then in its prompt, each image is a secret mark with the image's number.

    `placeholder` is what the model's own template writes for an image.
    """

    def __init__(self, placeholder: str) -> None:
        self._placeholder = placeholder
        self._secret = secret_digits()
        self._pattern = re.compile(rf"{self._secret}(\d{{{_NUMBER_DIGITS}}})")

    def mark(self, number: int) -> str:
        return f"{self._secret}{number:0{_NUMBER_DIGITS}}"

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The texts around its marks, and the numbers of those."""
        pieces = self._pattern.split(text)
        return pieces[::2], list(map(int, pieces[1::2]))

    def as_placeholders(self, text: str) -> str:
        return self._placeholder.join(self.split(text)[0])

    def render(self, render: Callable[[list[Message]], str], messages: list[Message]) -> str:
        """The template is given each image as a part of its own, so that it sets the spaces around it as in training.

        If it then leaves one out, as many do with a tool's, that role's images stay marks inside the text.
        """
        for roles in (("user", "tool"), ("user",)):
            numbers: list[int] = []
            parted = [self._in_parts(message, roles, numbers) for message in messages]
            if not numbers:
                break
            try:
                first, *rest = render(parted).split(self._placeholder)
            except TemplateOverrun:
                raise
            except TemplateRefusal:
                continue
            if len(rest) == len(numbers):
                return first + "".join(self.mark(number) + text for number, text in zip(numbers, rest, strict=True))
        return render(messages)

    def _in_parts(self, message: Message, roles: Collection[str], numbers: list[int]) -> Message:
        """It adds the message's images to `numbers`."""
        content = message["content"]
        texts, own = self.split(content[0]["text"] if isinstance(content, list) else content or "")
        if not own or message["role"] not in roles:
            return message
        numbers += own
        parts: list[dict[str, Any]] = []
        for text in texts:
            parts += [{"type": "image"}, {"type": "text", "text": text}] if text else [{"type": "image"}]
        return {**message, "content": parts[1:]}
