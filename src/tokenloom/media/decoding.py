"""From an image's file to its pixels as a person sees them: upright, and in RGB."""

import io
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from tokenloom import cancellation
from tokenloom.errors import RequestError, first_line

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow has dozens more, and one of them runs another program
_LONGEST_SIDE = 65535  # resizing takes memory in proportion to each side, however thin the image is
# Each scan of a progressive JPEG is a pass over the whole image, and may take only a few bytes. Real files have ten.
_START_OF_SCAN = b"\xff\xda"
_MOST_SCANS = 100
_BYTES_FOR_A_STRAY_MARKER = 1 << 15  # a phone may append a video, in which those two bytes come by chance
_BYTES_FOR_A_PIXEL = 16  # at the worst, which is WebP with its two canvases
_POLL_SECONDS = 0.05


class Decoder:
    """Any thread may use it. `free_bytes` gives the memory that the process could still take.

    The images that are open at one time have a quarter more than `max_pixels` between them. So the largest are decoded
    one at a time, and ordinary ones go on beside them.
    """

    def __init__(self, max_pixels: int, free_bytes: Callable[[], float] = lambda: math.inf) -> None:
        self._max_pixels = max_pixels
        self._free_bytes = free_bytes
        self._free_pixels = max_pixels + max_pixels // 4
        self._freed = threading.Condition()

    @contextmanager
    def open(self, source: bytes | Image.Image) -> Iterator[Image.Image]:
        """The first frame, which lasts as long as the block. Raises a RequestError if there is none to be had."""
        with _as_request_error():
            image = source if isinstance(source, Image.Image) else _read_header(source)
        self._check_size(*image.size)
        with self._room_for(image.width * image.height):
            if _BYTES_FOR_A_PIXEL * image.width * image.height > self._free_bytes():
                raise RequestError(
                    f"the image has {image.width} by {image.height} pixels, too many for the free memory"
                )
            with _as_request_error():
                if image is source:
                    image = image.copy()
                image.load()
                image = _in_rgb(_upright(image))
            with closing(image):
                yield image

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise RequestError(f"the image has {width} by {height} pixels; the limit is {self._max_pixels} in all")
        if max(width, height) > _LONGEST_SIDE or min(width, height) < 1:
            raise RequestError(f"the image has {width} by {height} pixels; a side must have 1 to {_LONGEST_SIDE}")

    @contextmanager
    def _room_for(self, pixels: int) -> Iterator[None]:
        with self._freed:
            while self._free_pixels < pixels:
                cancellation.check()
                self._freed.wait(_POLL_SECONDS)
            self._free_pixels -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free_pixels += pixels
                self._freed.notify_all()


def _read_header(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    most = _MOST_SCANS + len(data) // _BYTES_FOR_A_STRAY_MARKER
    if image.format in ("JPEG", "MPO") and data.count(_START_OF_SCAN) > most:
        raise ValueError(f"it has more than {_MOST_SCANS} scans")
    return image


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError("the image is not a PNG, JPEG, WebP or GIF file, or its header is corrupt") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"the image has too many pixels: {first_line(error, 200)}") from None
    except Exception as error:  # for a broken file, Pillow raises nearly every kind
        reason = first_line(error, 200) or type(error).__name__
        raise RequestError(f"the image cannot be decoded; it may be corrupt, cut short or closed ({reason})") from None


def _upright(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # a viewer too shows the pixels of a file whose EXIF data are broken
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # which `convert` would clip at 255
        image = image.point(lambda level: level / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
