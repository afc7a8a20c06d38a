"""A conversation as a Python program gives it. Unlike a request, it may name files and hold objects."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from tokenloom.chat.content import checked_detail
from tokenloom.chat.messages import read_messages
from tokenloom.errors import RequestError
from tokenloom.media.loader import ImageSource
from tokenloom.options import Body
from tokenloom.serving.inputs import Conversation

Messages = Sequence[Mapping[str, Any]]
Pictures = ImageSource | Sequence[ImageSource] | None  # here a text is a path, unless it is a URL

_OBJECTS = (bytes, bytearray, os.PathLike, Image.Image)
_URL = re.compile(r"\s*(data:|https?://)", re.IGNORECASE)


def read_conversation(messages: str | Messages, images: Pictures = None, detail: str | None = None) -> Conversation:
    """A text is the user's one message.

    As in transformers, the images fill any parts that have only their type. The rest go into the user's last message.
    """
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    try:
        listed: list[dict[str, Any]] = [dict(item) for item in given]
    except (TypeError, ValueError):
        raise RequestError("a conversation is a text, or a list of messages", "messages") from None
    left = _as_list(images)
    for message in listed:
        if isinstance(message.get("content"), list):
            message["content"] = [
                left.pop(0) if left and part == {"type": "image"} else part for part in message["content"]
            ]
    listed = [_with_parts(message, message.pop("images", None)) for message in listed]
    if left:
        users = [index for index, message in enumerate(listed) if message.get("role") == "user"]
        if not users:
            raise RequestError("images need a user's message to go with", "images")
        listed[users[-1]] = _with_parts(listed[users[-1]], left)
    read = read_messages(Body({"messages": listed}))
    for message in read:
        whole_characters(message["content"], "messages")
    for image in (image for message in read for image in message.get("images", ())):
        image["source"] = _source(image["source"], image["param"])
        if detail is not None and image["detail"] == "auto":
            image["detail"] = checked_detail(detail, "detail")
    return Conversation(read)


def whole_characters(text: str, param: str) -> str:
    """A Python string can hold what no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{param} has half of a surrogate pair, which is no character", param) from None
    return text


def _with_parts(message: dict[str, Any], images: Pictures) -> dict[str, Any]:
    """Its content has a part for each image."""
    content = message.get("content")
    parts = _as_list(content or ())
    if not _as_list(images) and not any(isinstance(part, _OBJECTS) for part in parts):
        return message
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    parts = [*_as_list(images), *parts]
    return message | {
        "content": [part if isinstance(part, dict) else {"type": "image", "image": part} for part in parts]
    }


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _source(given: Any, param: str) -> ImageSource | None:
    if isinstance(given, str) and not _URL.match(given):
        return Path(os.path.expanduser(given.removeprefix("file://")))
    if isinstance(given, bytearray):
        return bytes(given)
    if given is None or isinstance(given, str | bytes | os.PathLike | Image.Image):
        return given
    raise RequestError(
        f"{param}: an image is a path, a URL, bytes or a Pillow image, not {type(given).__name__}", param
    )
