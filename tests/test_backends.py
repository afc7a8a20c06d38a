"""The contract that every backend keeps."""

import numpy as np
import pytest

from support import models
from tokenloom import _kernels
from tokenloom.backends.protocol import Span

FIRST, SECOND = (np.random.default_rng(seed).integers(0, 300, 300).tolist() for seed in (1, 2))
BACKENDS = [f"native {name} {kind}" for name in _kernels.instruction_sets() for kind in ("none", "q8_0", "q4_0")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    models.save_tiny(folder)
    return folder


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, folder):
    _, name, quantization = request.param.split()
    return models.native(folder, quantization, instruction_set=name, threads=2)


def agree(backend, got, expected):
    return np.array_equal(got, expected) if backend.traits.invariant else np.allclose(got, expected, atol=0.05)


def pages_from(backend, first):
    count = -(-300 // backend.traits.page_tokens)
    return list(range(first * count, (first + 1) * count))


@pytest.mark.parametrize("chunk", [1, 7, 255])
def test_chunks_change_nothing(backend, chunk):
    assert agree(backend, models.logits_of(backend, FIRST, chunk), models.logits_of(backend, FIRST))


def test_a_ragged_batch_gives_each_span_its_own_rows(backend):
    first, second = models.logits_of(backend, FIRST), models.logits_of(backend, SECOND)
    one, two, three = (pages_from(backend, n) for n in range(3))
    backend.forward([Span(FIRST[:270], 0, one[::-1], 0)])
    spans = [Span(SECOND[:40], 0, two, 3), Span(SECOND[:9], 0, three, 0), Span(FIRST[270:272], 270, one[::-1], 2)]
    output = backend.forward(spans)
    assert agree(backend, output.logits(0, 3), second[37:40]) and agree(backend, output.logits(3, 5), first[270:272])


def test_a_prefix_can_be_shared_copied_and_written_over(backend):
    mixed = FIRST[:270] + SECOND[:10]
    expected, first = models.logits_of(backend, mixed), models.logits_of(backend, FIRST)
    one, two, split = pages_from(backend, 0), pages_from(backend, 1), 270 // backend.traits.page_tokens
    backend.copy_page(one[split], two[split])
    spans = [Span(mixed[270:], 270, one[:split] + two[split:], 10), Span(FIRST[280:285], 280, one, 5)]
    got = backend.forward(spans).logits(0, 15)
    assert agree(backend, got[:10], expected[270:]) and agree(backend, got[10:], first[280:285])


def test_allowed_tokens_get_their_true_logits(backend):
    expected, allowed = models.logits_of(backend, FIRST[:5])[-1], np.zeros(10, np.uint32)
    allowed[[2, 9]] = 1
    got = backend.forward([Span(FIRST[:5], 0, [0], 1)]).logits(0, 1, allowed)[0]
    assert agree(backend, got[[64, 288]], expected[[64, 288]])


@pytest.mark.parametrize("quantization", ["none", "q8_0", "q4_0"])
def test_the_thread_count_changes_nothing(folder, quantization):
    one, five = (models.logits_of(models.native(folder, quantization, threads=n), FIRST, 50) for n in (1, 5))
    assert np.array_equal(one, five)
