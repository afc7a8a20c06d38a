"""A conversation as a Python program gives it. Unlike a request, it may name files and hold objects."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from tokenloom.chat.messages import read_messages
from tokenloom.errors import RequestError
from tokenloom.media.loader import ImageSource
from tokenloom.options import Body
from tokenloom.serving.inputs import Conversation

Messages = Sequence[Mapping[str, Any]]
Pictures = ImageSource | Sequence[ImageSource]  # here a text is a path, unless it is a URL

_OBJECTS = (bytes, bytearray, os.PathLike, Image.Image)
_URL = re.compile(r"\s*(data:|https?://)", re.IGNORECASE)


def read_conversation(messages: str | Messages, images: Pictures = ()) -> Conversation:
    """A text is the user's one message. The images are added to the user's last."""
    listed: list[dict[str, Any]] = (
        [{"role": "user", "content": messages}] if isinstance(messages, str) else [dict(item) for item in messages]
    )
    listed = [_with_parts(message, message.pop("images", None) or ()) for message in listed]
    if _as_list(images):
        users = [index for index, message in enumerate(listed) if message.get("role") == "user"]
        if not users:
            raise RequestError("images need a user's message to go with", "images")
        listed[users[-1]] = _with_parts(listed[users[-1]], images)
    read = read_messages(Body({"messages": listed}))
    for image in (image for message in read for image in message.get("images", ())):
        image["source"] = _source(image["source"], image["param"])
    return Conversation(read)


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
