"""Gets the image that a request names, checks all of it, and knows it by its pixels."""

import binascii
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from tokenloom.errors import RequestError
from tokenloom.media.decoding import Decoder
from tokenloom.media.fetching import Fetcher

# A text is a URL. The others can come only from a Python program, since no JSON is parsed into them.
ImageSource = str | bytes | os.PathLike[str] | Image.Image

_REMEMBERED = 4096  # files. A conversation sends its images again in each turn.
_BYTES_HASHED_AT_ONCE = 1 << 22
_LONGEST_PATH = 255
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageLimits(NamedTuple):
    """The operator's, and the machine's."""

    max_bytes: int
    max_pixels: int
    allowed_hosts: Sequence[str]
    free_bytes: Callable[[], float]


@dataclass(frozen=True)
class Picture:
    """An image that is known to decode. It holds its file and not its pixels, which take many times the memory."""

    size: tuple[int, int]  # width and height
    digest: bytes  # of its pixels
    source: bytes | Image.Image
    decoder: Decoder

    def open(self) -> AbstractContextManager[Image.Image]:
        return self.decoder.open(self.source)


class ImageLoader:
    """Any thread may use it."""

    def __init__(self, limits: ImageLimits) -> None:
        self._max_bytes = limits.max_bytes
        self._decoder = Decoder(limits.max_pixels, limits.free_bytes)
        self._fetcher = Fetcher(limits.allowed_hosts, limits.max_bytes)
        self._lock = threading.Lock()
        self._known: OrderedDict[Hashable, tuple[tuple[int, int], bytes]] = OrderedDict()

    def load(self, source: ImageSource, owner: Hashable, deadline: float) -> Picture:
        """Raises a RequestError that says what is wrong with it. The deadline is for fetching, in monotonic time."""
        if isinstance(source, Image.Image):
            with self._decoder.open(source) as image:
                return Picture(image.size, _digest(image), _bare_copy(image), self._decoder)
        data = self._read(source, deadline)
        if len(data) > self._max_bytes:
            raise RequestError(f"the image has more than {self._max_bytes} bytes, which is the limit")
        key = owner, hashlib.sha256(data).digest()  # with the owner, so that its speed shows nobody what others sent
        with self._lock:
            known = self._known.pop(key, None)
        if known is None:
            with self._decoder.open(data) as image:
                known = image.size, _digest(image)
        with self._lock:
            self._known[key] = known
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return Picture(*known, data, self._decoder)

    def _read(self, source: str | bytes | os.PathLike[str], deadline: float) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str):
            try:
                with open(source, "rb") as file:
                    return file.read(self._max_bytes + 1)
            except OSError as error:
                raise RequestError(f"{os.fspath(source)[:200]} cannot be read: {error.strerror}") from None
        source = source.strip()
        if source[:5].lower() == "data:":
            return _data_in(source)
        if ":" not in source[:8] and len(source) > _LONGEST_PATH:
            raise RequestError("the image is no URL; base64 needs a prefix such as data:image/png;base64,")
        return self._fetcher.fetch(source, deadline)


def _data_in(url: str) -> bytes:
    """Whatever type it states, since clients often call every image a JPEG. Its base64 may be wrapped or unpadded."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith("base64"):
        raise RequestError("an image's data URL must be of the form data:image/png;base64,...")
    encoded = payload.encode()
    if b"%" in encoded:
        encoded = encoded.replace(b"%2B", b"+").replace(b"%2F", b"/").replace(b"%3D", b"=")
    encoded = encoded.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(encoded + b"=" * (-len(encoded) % 4), strict_mode=True)
    except binascii.Error:
        raise RequestError("the image's data are not valid base64") from None


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    step = max(_BYTES_HASHED_AT_ONCE // (3 * image.width), 1)
    for top in range(0, image.height, step):
        digest.update(image.crop((0, top, image.width, min(top + step, image.height))).tobytes())
    return digest.digest()


def _bare_copy(image: Image.Image) -> Image.Image:
    """The caller may go on drawing on its own. Without its EXIF data, this one cannot be turned a second time."""
    return Image.frombytes("RGB", image.size, image.tobytes())
