"""Images as people have them, and as a Python program gives them."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from support.client import user
from support.pictures import blotches, data_url, part, saved
from tokenloom import LLM, cancellation
from tokenloom.errors import RequestError, SetupError
from tokenloom.media.decoding import Decoder
from tokenloom.media.fetching import Fetcher
from tokenloom.models.file_names import projectors_for

PHOTO = blotches(60, 40)
GREY = PHOTO.convert("L")


def decoded(data):
    with Decoder(10**6).open(data) as image:
        return np.asarray(image).astype(int)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def with_a_hole(image):
    """Under the hole it is black, as most programs leave it."""
    pixels = np.array(image.convert("RGBA"))
    pixels[:10] = 0
    return Image.fromarray(pixels)


ON_WHITE = np.array(PHOTO)
ON_WHITE[:10] = 255
FILES = {
    "upright by EXIF": (saved(PHOTO.rotate(90, expand=True), "JPEG", exif=turned(6), quality=95), PHOTO),
    "mirrored WebP": (saved(PHOTO.transpose(Image.FLIP_LEFT_RIGHT), "WEBP", exif=turned(2), lossless=True), PHOTO),
    "broken EXIF": (saved(PHOTO, "PNG", exif=b"Exif\0\0junk"), PHOTO),
    "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO),
    "a phone's two frames": (saved(PHOTO, "MPO", save_all=True, append_images=[GREY], quality=95), PHOTO),
    "grey": (saved(GREY, "JPEG", quality=95), GREY.convert("RGB")),
    "grey in 16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB")),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1").convert("RGB")),
    "alpha": (saved(with_a_hole(PHOTO)), ON_WHITE),
    "grey with alpha": (saved(with_a_hole(PHOTO).convert("LA")), Image.fromarray(ON_WHITE).convert("L").convert("RGB")),
    "GIF with a clear colour": (saved(with_a_hole(PHOTO), "GIF"), ON_WHITE),
    "animated": (saved(PHOTO, "GIF", save_all=True, append_images=[GREY]), PHOTO),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_decoded_as_a_viewer_shows_it(name):
    data, expected = FILES[name]
    assert np.abs(decoded(data) - np.asarray(expected)).mean() < 7


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_file_is_decoded_or_refused(name, place, junk, is_cut):
    data = FILES[name][0]
    try:
        pixels = decoded(data[:place] + junk + (b"" if is_cut else data[place + len(junk) :]))
    except RequestError as error:
        assert "image" in str(error)
    else:
        assert pixels.shape[2] == 3


def test_an_image_is_refused_if_the_memory_that_is_free_could_not_hold_it():
    with pytest.raises(RequestError, match="free memory"), Decoder(10**6, lambda: 20_000).open(saved(PHOTO)):
        pass


def test_an_ordinary_image_is_decoded_beside_the_largest():
    decoder = Decoder(4 * PHOTO.width * PHOTO.height)
    with decoder.open(blotches(120, 80)), cancellation.time_limit(1):
        with decoder.open(saved(PHOTO)) as image:
            assert image.size == PHOTO.size
        with pytest.raises(cancellation.OutOfTime), cancellation.time_limit(0.1), decoder.open(blotches(120, 80)):
            pass


@pytest.fixture(scope="module")
def llm(seeing_family):
    with LLM(seeing_family("gemma4 31b"), max_model_len=1024) as loaded:
        yield loaded


def test_a_program_gives_a_path_or_bytes_or_a_pillow_image(llm, tmp_path):
    path = tmp_path / "my photo.png"
    path.write_bytes(saved(PHOTO.rotate(90, expand=True), exif=turned(6)))
    opened = Image.open(path)
    text = {"type": "text", "text": "Hm?"}

    def ask(messages, **more):
        return [
            (token.id, token.logprob) for token in llm.chat(messages, **more, logprobs=0, seed=1, max_tokens=2).tokens
        ]

    expected = ask(user([part(PHOTO), text]))
    assert expected != ask("Hm?") == ask("Hm?", images=None)
    assert ask(user([{"type": "image"}, text]), images=PHOTO) == expected
    for image in (path, str(path), path.read_bytes(), opened, PHOTO, data_url(PHOTO)):
        assert ask("Hm?", images=image) == ask("Hm?", images=[image]) == expected
        assert ask([{"role": "user", "content": "Hm?", "images": [image]}]) == expected
        assert ask(user([{"type": "image", "image": image}, text])) == expected
        assert ask(user([{"type": "image_url", "image_url": {"url": image}}, text])) == expected
    assert ask(user([PHOTO, "Hm?"])) == expected
    assert opened.size == (40, 60) and opened.getpixel((0, 0)) and PHOTO.getpixel((0, 0))  # the caller's are untouched
    for wrong, problem in ((tmp_path / "no.png", "no.png cannot be read"), (io.BytesIO(), "not BytesIO")):
        with pytest.raises(RequestError, match=problem):
            llm.chat("Hm?", images=wrong)


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 2)])
def test_a_very_thin_image_is_seen(llm, size):
    assert 60 < llm.chat("Hm?", images=blotches(*size), max_tokens=1).usage.prompt_tokens < 120


def test_detail_and_the_flag_trade_tokens_for_time(llm, seeing_family):
    def extra_tokens(llm):
        chats = [user([part(blotches(90, 90), detail=detail)]) for detail in ("low", "auto", "high")]
        low, *others = (answer.usage.prompt_tokens for answer in llm.chat(chats, max_tokens=0))
        return [count - low for count in others]

    assert extra_tokens(llm) == [0, 23**2 - 8**2]  # the most that leaves room in this context
    assert llm.chat("", images=blotches(90, 90), detail="high", max_tokens=0).usage.prompt_tokens > 23**2
    with LLM(seeing_family("gemma4 31b"), image_max_tokens=140) as limited:
        assert extra_tokens(limited) == [11**2 - 8**2] * 2
    with pytest.raises(RequestError, match="low, auto or high"):
        llm.chat(user([part(PHOTO, detail="best")]))


@pytest.mark.parametrize("url", ["http://example.test.evil.test/", "http://badexample.test/", "http://other.test:81/"])
def test_a_host_that_only_resembles_a_listed_one_is_refused(url):
    with pytest.raises(RequestError, match="fetches no images"):
        Fetcher(["example.test, *.example.test", "other.test:80"], 100).fetch(url, 0)


def test_a_url_in_the_list_of_hosts_is_an_error():
    with pytest.raises(SetupError, match="allowed-media-domains"):
        Fetcher(["https://example.test/"], 100)


def test_the_likeliest_mmproj_comes_first():
    names = ["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "Big-9B-Q8_0.gguf"]
    assert projectors_for("Big-9B-Q8_0.gguf", names) == names[2::-1]
    names = ["mmproj-Big-4B-f16.gguf", "Big-9B.mmproj-Q8_0.gguf", "mmproj-Other-9B-f16.gguf"]
    assert projectors_for("Big-9B-F16.gguf", names)[0] == names[1]
