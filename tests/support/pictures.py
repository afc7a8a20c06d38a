"""Pictures that the tests draw, and the ways in which each protocol carries one."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support.client import CHAT
from support.protocols import MESSAGES, RESPONSES


def blotches(width=150, height=100, seed=0):
    """Smooth like a photograph, with a little grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 236, (5, 7, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return Image.fromarray(np.asarray(coarse) + rng.integers(0, 20, (height, width, 3), np.uint8))


def disc(colour, size=(480, 320)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) // 3, colour)
    return image


def sign(text):
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((256, 128), text, "black", ImageFont.load_default(110), "mm")
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def blank_png(width, height, rows=None):
    """It is small whatever its size. With `rows` it has the data of only so many."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj()
    data = b"".join(packer.compress(bytes(1 - (-width // 8))) for _ in range(rows or height)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def part(image, route=CHAT, **fields):
    """A text is the URL itself."""
    url = image if isinstance(image, str) else data_url(image)
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url, **fields}
    if route == MESSAGES and url.startswith("data:"):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    if route == MESSAGES:
        return {"type": "image", "source": {"type": "url", "url": url}}
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def parts(*items, route=CHAT, **fields):
    """Texts and images."""
    kind = "input_text" if route == RESPONSES else "text"
    return [{"type": kind, "text": item} if isinstance(item, str) else part(item, route, **fields) for item in items]
