"""A message's content: text, with images at places in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

from tokenloom.errors import RequestError
from tokenloom.options import Body

IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
# "original" asks OpenAI's newest models for all that they can take.
_DETAILS = {"low": "low", "auto": "auto", "high": "high", "original": "high"}


class ImagePart(TypedDict):
    """An image as a request names it. Nothing has been fetched or decoded."""

    at: int  # in the message's text
    source: Any  # a URL; or, from a Python program, anything else that `ImageLoader` takes. None if there is none.
    detail: str
    param: str  # the part's path in the request
    is_required: bool  # the request fails if it cannot be seen


@dataclass(frozen=True)
class Content:
    text: str = ""
    images: tuple[ImagePart, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.images)

    def fields(self) -> dict[str, Any]:
        """As a message has it."""
        return {"content": self.text, **({"images": list(self.images)} if self.images else {})}

    def after(self, prefix: str) -> "Content":
        return Content(prefix + self.text, _moved(self.images, len(prefix)))


def joined(parts: Iterable[Content]) -> Content:
    """Texts that follow each other get a line each. Around an image, the chat template decides."""
    texts: list[str] = []
    images: list[ImagePart] = []
    length = 0
    ends_in_text = False
    for part in parts:
        if ends_in_text and not (part.images and part.images[0]["at"] == 0):
            part = part.after("\n")
        texts.append(part.text)
        images += _moved(part.images, length)
        length += len(part.text)
        ends_in_text = not (part.images and part.images[-1]["at"] == len(part.text))
    return Content("".join(texts), tuple(images))


def read_image(part: Body, is_question: bool) -> Content:
    """In the form of chat, Responses, Messages, vLLM or transformers."""
    holder = part.inner("image_url") if isinstance(part.take("image_url"), dict) else part
    detail = holder.take("detail") or part.take("detail") or "auto"
    detail = checked_detail(detail, holder.path("detail")) if is_question else _DETAILS.get(str(detail), "auto")
    part.accept(["uuid"])  # vLLM takes a client's word that two images are the same. We look.
    block = part.inner("source") if isinstance(part.take("source"), dict) else holder
    block.accept(("type", "media_type", "mime_type", "format", "file_id"))
    source: Any
    if isinstance(data := block.take("data"), str):
        source = data if data.startswith("data:") else f"data:{str(block.take('media_type') or '')[:40]};base64,{data}"
    else:
        given = (block.take(name) for name in ("url", "image_url", "image", "image_pil", "path"))
        source = next((each for each in given if not isinstance(each, dict | list | int | float | None)), None)
    image = ImagePart(at=0, source=source, detail=detail, param=part.own_path, is_required=is_question)
    return Content(images=(image,))


def checked_detail(given: object, param: str) -> str:
    if str(given) not in _DETAILS:
        raise RequestError(f"{param} must be low, auto or high", param)
    return _DETAILS[str(given)]


def read_attached(message: Body, is_question: bool) -> Content:
    """A message's `images`, as Ollama's clients send them: each is a URL, or else plain base64."""
    images = []
    for index, given in enumerate(message.take("images") if message.count("images", list) else ()):
        source = given if isinstance(given, str) else None
        if source is not None and ":" not in source[:8]:
            source = f"data:;base64,{source}"
        param = f"{message.path('images')}[{index}]"
        images.append(ImagePart(at=0, source=source, detail="auto", param=param, is_required=is_question))
    return Content(images=tuple(images))


def split_at_images(message: dict[str, Any]) -> list[str | ImagePart]:
    """The message's texts and images, in order. No text is empty."""
    text = message["content"]
    pieces: list[str | ImagePart] = []
    start = 0
    for image in message.get("images", ()):
        pieces += [text[start : image["at"]], image]
        start = image["at"]
    return [piece for piece in (*pieces, text[start:]) if piece]


def _moved(images: Iterable[ImagePart], distance: int) -> tuple[ImagePart, ...]:
    return tuple({**image, "at": image["at"] + distance} for image in images)
