"""Images in the scheduler and the step loop, over a fake backend and a fake tower."""

import contextlib
import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake import CONTEXT, cache_layout, hold_first_step, outcome, rig
from support.slow import slow_except
from support.waiting import eventually
from tokenloom.engine import image_queue
from tokenloom.engine.prompt_images import PlacedImage, PlacedTile, PromptImages
from tokenloom.errors import EngineError
from tokenloom.options import Options
from tokenloom.serving.inputs import RawPrompt

FIRST_IMAGE = 5  # here, a run of one token from this one on is an image, in tiles of up to BLOCK rows
BLOCK = 13
ROW_TOKEN = 1


class Tower:
    """A tile's pixels are its rows' values."""

    def __init__(self):
        self.may_go_on = lambda tile: True
        self.ended = []

    def encode(self, tile):
        try:
            yield
            while not self.may_go_on(tile):
                yield
            return np.array(tile, np.float32)[:, None]
        finally:
            self.ended.append(tile)


def images_in(tokens):
    start = 0
    for token, run in itertools.groupby(tokens):
        end = start + len(list(run))
        if token >= FIRST_IMAGE and end - start > 1:
            tiles = [PlacedTile(first, 1, min(BLOCK, end - first)) for first in range(start, end, BLOCK)]
            pixels = [[token * 100 + tile.start - start + row for row in range(tile.columns)] for tile in tiles]
            yield PlacedImage(bytes([token, end - start]), tiles, lambda pixels=pixels: pixels)
        start = end


@contextlib.contextmanager
def seeing(is_bidirectional=False, **settings):
    tower = Tower()
    with rig(tower=tower, **settings) as made:
        build = made.inputs.prompts.build

        def with_images(item, options, owner):
            images = list(images_in(item.content))
            built = build(RawPrompt([ROW_TOKEN if token >= FIRST_IMAGE else token for token in item.content]), options)
            return replace(built, images=PromptImages(images, True, is_bidirectional) if images else None)

        made.inputs.prompts.build, made.tower = with_images, tower
        yield made


pieces = st.sampled_from([[1], [2, 3], [1, 2, 3] * 5, [5] * 2, [6] * 2, [5] * 13, [6] * 13, [7] * 20])
prompts = st.lists(pieces, min_size=1, max_size=4).map(lambda parts: RawPrompt([*itertools.chain(*parts), 2]))
options = st.builds(
    Options,
    seed=st.just(1),
    max_tokens=st.integers(1, 12),
    n=st.integers(1, 2),
    logprobs=st.just(1),
    prompt_logprobs=st.sampled_from([None, None, 0]),
    banned_strings=st.sampled_from([(), ("aa",)]),
    priority=st.integers(0, 1),
)


KINDS = {"full": {}, "window": {"window": 7}, "all": {"window": 18, "states": 1}}


@pytest.mark.parametrize("kinds", slow_except(KINDS, "all"))
@settings(max_examples=40)
@given(
    requests=st.lists(st.tuples(st.lists(prompts, min_size=1, max_size=2), options), min_size=1, max_size=5),
    is_bidirectional=st.booleans(),
    page_tokens=st.sampled_from([1, 4]),
    spare=st.sampled_from([0, 3, 300]),
    budget=st.sampled_from([1, 5, 1000]),
    draft=st.sampled_from([None, 0.3]),
    kept_bytes=st.sampled_from([0, 1000]),
    uses_disk=st.booleans(),
    hang_ups=st.sets(st.integers(0, 4), max_size=1),
)
def test_any_load_with_images_gives_the_outputs_of_running_alone(
    kinds,
    requests,
    is_bidirectional,
    page_tokens,
    spare,
    budget,
    draft,
    kept_bytes,
    uses_disk,
    hang_ups,
    tmp_path_factory,
):
    expected = []
    for request in requests:
        with seeing(is_bidirectional, idle=0, running=1, **KINDS[kinds]) as alone:
            expected.append(outcome(alone.submit(*request)))
    cache = {"page_tokens": page_tokens, "max_block": BLOCK * is_bidirectional, "states": 0} | KINDS[kinds]
    cache["window_pages"] = cache_layout(**cache).window_pages_for(CONTEXT) + spare
    cache |= {"pages": CONTEXT // page_tokens + spare, "states": cache["states"] * (1 + spare)}
    disk = tmp_path_factory.mktemp("pages") if uses_disk else None
    with (
        pytest.MonkeyPatch.context() as patch,
        seeing(is_bidirectional, **cache, running=3, budget=budget, draft=draft, disk=disk) as made,
    ):
        patch.setattr(image_queue, "KEPT_BYTES", kept_bytes)
        gate = hold_first_step(made)
        streams = [made.submit(*request) for request in requests]
        gate.set()
        for index, stream in enumerate(streams):
            if index in hang_ups:
                stream.close()
            else:
                assert outcome(stream) == expected[index]
        assert outcome(made.submit(*requests[0])) == expected[0]


def ask(made, *tokens):
    return made.submit([RawPrompt([*tokens, 2])], Options(max_tokens=20, ignore_eos=True, logprobs=0, seed=1))


def test_others_go_on_during_an_encoding_which_ends_with_the_last_that_waits_for_it():
    with seeing() as made:
        has_begun = threading.Event()
        made.tower.may_go_on = lambda tile: has_begun.set()
        first, second = ask(made, 5, 5), ask(made, 3, 5, 5)
        assert has_begun.wait(30)
        first.close()
        assert len(outcome(ask(made, 1, 2))[0]["tokens"]) == 20 and made.tower.ended == []
        second.close()
        eventually(lambda: made.tower.ended == [[500, 501]])
        assert made.engine.stats.encoded_images == 0


def test_an_image_that_fails_takes_only_its_own_requests_with_it():
    with seeing() as made:
        made.tower.may_go_on = lambda tile: 1 / (tile[0] != 500)
        bad, good = ask(made, 5, 5), ask(made, 6, 6)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            outcome(bad)
        assert len(outcome(good)[0]["tokens"]) == 20


def test_one_key_cannot_tell_which_images_another_has_sent():
    with seeing() as made:
        for owner in ("ann", "ann", "bob"):
            outcome(made.submit([RawPrompt([5, 5, 2])], Options(max_tokens=1), owner))
        assert made.engine.stats.encoded_images == 2
