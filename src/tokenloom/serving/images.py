"""From the images that a conversation names to their places in its prompt."""

import hashlib
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from tokenloom import cancellation
from tokenloom.chat.content import Content, ImagePart, joined, split_at_images
from tokenloom.chat.image_marks import ImageMarks
from tokenloom.chat.messages import Message
from tokenloom.engine.prompt_images import PlacedImage, PlacedTile, PromptImages
from tokenloom.errors import RequestError
from tokenloom.media.loader import ImageLoader, Picture
from tokenloom.models.vision.model import Detail, Layout, Pixels, Size, VisionModel
from tokenloom.serving.inputs import Conversation
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.tokenizer import Tokenizer

_SHARE_OF_CONTEXT = 0.75  # the most that one image may take


class _Seen(NamedTuple):
    picture: Picture
    layout: Layout


@dataclass(frozen=True)
class Shown:
    """A conversation in which each image has become a mark, or else a line that says it cannot be seen."""

    messages: Sequence[Message]
    ignored: Sequence[str] = ()  # the paths of the latter
    marks: ImageMarks | None = None
    images: Sequence[_Seen] = field(default=(), repr=False)  # by their marks' numbers


class TooManyImageTokens(Exception):
    """Its argument is how many there are at least."""


def budgets(model: VisionModel, settings: EngineSettings, context: int) -> dict[Detail, int]:
    """The most tokens that an image becomes, for each `detail`."""
    chosen = dict(model.budgets)
    if (most := settings.image_max_tokens) is not None:
        chosen = {"low": min(chosen["low"], most), "auto": most, "high": most}
    return {detail: min(tokens, max(int(context * _SHARE_OF_CONTEXT), 1)) for detail, tokens in chosen.items()}


class ImageProcessor:
    """Any thread may use it. `model` is None if there is no vision tower, and `reason` then says why not."""

    def __init__(
        self,
        model: VisionModel | None,
        reason: str,
        loader: ImageLoader,
        tokenizer: Tokenizer,
        settings: EngineSettings,
        context: int,
    ) -> None:
        self.sees = model is not None
        self._model = model
        self._reason = reason
        self._loader = loader
        self._tokenizer = tokenizer
        self._settings = settings
        self._budgets = budgets(model, settings, context) if model else {}

    def show(self, conversation: Conversation, owner: Hashable, max_tokens: float) -> Shown:
        """Fetches and checks the images. It stops with TooManyImageTokens once they have more than `max_tokens`.

        One in the question that cannot be seen is an error. Elsewhere it would stay, and fail the history for good.
        """
        parts = [part for message in conversation.messages for part in message.get("images", ())]
        if not parts:
            return Shown(conversation.messages)
        if self.sees and len(parts) > self._settings.max_images:
            message = f"the request has {len(parts)} images; the limit is {self._settings.max_images}"
            raise RequestError(message, conversation.param)
        marks = ImageMarks(self._model.placeholder if self._model else "")
        deadline = time.monotonic() + self._settings.max_fetch_seconds
        images: list[_Seen] = []
        ignored = []
        stand_ins: dict[int, Content] = {}  # by each part's id
        # The question's go first, so that a dead link in the history cannot use up their time.
        for part in sorted(parts, key=lambda part: not part["is_required"]):
            cancellation.check()
            try:
                images.append(self._see(part, owner, deadline))
            except RequestError as error:
                if part["is_required"]:
                    raise RequestError(f"{part['param']}: {error}", error.param or part["param"]) from None
                ignored.append(part["param"])
                stand_ins[id(part)] = self._unseen()
                continue
            stand_ins[id(part)] = Content(images=(part | {"at": 0, "source": marks.mark(len(images) - 1)},))
            if (count := sum(image.layout.num_tokens for image in images)) > max_tokens:
                raise TooManyImageTokens(count)
        messages = [_with_stand_ins(message, stand_ins) for message in conversation.messages]
        return Shown(messages, ignored, marks if images else None, images)

    def encode(self, text: str, shown: Shown) -> tuple[list[int], PromptImages | None]:
        """The tokens of a prompt that has been rendered from these messages, or from some of them."""
        if shown.marks is None or self._model is None:
            return self._tokenizer.encode_shielded(text), None
        (pending, *texts), numbers = shown.marks.split(text)
        row_token = self._tokenizer.id_of(self._model.image_token) or 0  # some GGUF files leave it out
        tokens: list[int] = []
        placed = []
        for number, following in zip(numbers, texts, strict=True):
            picture, layout = shown.images[number]
            tiles = []
            for before, tile in zip(layout.texts, layout.tiles, strict=False):
                tokens += self._tokenizer.encode_shielded(pending + before)
                tiles.append(PlacedTile(len(tokens), tile.rows, tile.columns))
                tokens += [row_token] * tile.num_tokens
                pending = ""
            pending = layout.texts[-1] + following
            key = hashlib.sha256(picture.digest + repr(layout).encode()).digest()
            placed.append(PlacedImage(key, tiles, partial(_cut, self._model, picture, layout)))
        tokens += self._tokenizer.encode_shielded(pending)
        return tokens, PromptImages(placed, self._model.has_mrope, self._model.is_bidirectional) if placed else None

    def _see(self, part: ImagePart, owner: Hashable, deadline: float) -> _Seen:
        if self._model is None:
            raise RequestError(f"this model reads only text, not images{self._reason}", f"{part['param']}.type")
        if part["source"] is None:
            raise RequestError("the image needs a URL or base64 data; files are not stored here by id")
        picture = self._loader.load(part["source"], owner, deadline)
        return _Seen(picture, self._model.layout(Size(*picture.size), self._budgets[cast(Detail, part["detail"])]))

    def _unseen(self) -> Content:
        """It does not give the error, which may differ from turn to turn and so spoil the prefix cache."""
        reason = "it could not be loaded" if self.sees else "this model reads only text"
        return Content(f"[The image that was here cannot be seen: {reason}.]")


def _with_stand_ins(message: Message, stand_ins: dict[int, Content]) -> Message:
    if "images" not in message:
        return message
    pieces = split_at_images(message)
    content = joined(Content(piece) if isinstance(piece, str) else stand_ins[id(piece)] for piece in pieces)
    texts = (piece if isinstance(piece, str) else piece["source"] for piece in split_at_images(content.fields()))
    return {key: value for key, value in message.items() if key != "images"} | {"content": "".join(texts)}


def _cut(model: VisionModel, picture: Picture, layout: Layout) -> list[Pixels]:
    with picture.open() as image:
        return model.cut(image, layout)
