"""Each instruction set that this processor has, against NumPy."""

import os

import numpy as np
import pytest

from support.gguf_files import BLOCKS, QUANTS, random_blocks
from support.models import relative_error
from support.waiting import eventually
from tokenloom import _kernels
from tokenloom._kernels import Cpu, Format, KVFormat, ThreadPool
from tokenloom.backends.protocol import Span, StateSpan
from tokenloom.models.grids import grid_of

every_set = pytest.mark.parametrize("name", _kernels.instruction_sets())
FORMATS = {Format.F32: 1e-6, Format.Q8_0: 0.015, Format.Q4_0: 0.1}  # the relative error to expect
FORMATS |= {Format.F16: 5e-4, Format.Q6_K: 0.025, Format.Q5_K: 0.045, Format.Q4_K: 0.085}


def pack(cpu, data, stored, shape, kind):
    matrix = cpu.allocate(*shape, kind)
    cpu.pack_rows(matrix, 0, data.view(np.uint8).ravel(), stored)
    return matrix


def program_of(cpu, table, width):
    """It only looks its tokens up. Returns it with its cache and the buffer."""
    cache = _kernels.Cache()
    program = _kernels.Program(cpu, cache)
    program.embed(stream := program.buffer(width), table)
    return program, cache, stream


def product(cpu, weights, rows, kind, **settings):
    matrix = pack(cpu, weights, Format.F32, weights.shape, kind)
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32)))
    out = np.zeros((len(rows), len(weights) + -len(weights) % 32), np.float32)
    cpu.multiply(matrix, padded, out, **settings)
    return out[:, : len(weights)]


def extreme_rows(width):
    """With the highest codes, these come closest to overflowing a sum in 16 bits."""
    patterns = ([1], [-1], [1, 0], [1, -1], [1, 1, 0, 0, 0, 0, 0, 0], [0.503, 0.497], [1, 1, 0, 0])
    return np.array([np.resize(pattern, width) for pattern in patterns], np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@every_set
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (50, 70), (96, 256)])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(name, kind, shape):
    weights, rows = normal(*shape), normal(29, shape[1])
    together = product(Cpu(ThreadPool(3), name), weights, rows, kind)
    assert relative_error(together, rows.astype(np.float64) @ weights.T) < FORMATS[kind]
    for count in range(1, 15):
        assert np.array_equal(
            product(Cpu(ThreadPool(1), name), weights, rows[count : 2 * count], kind), together[count : 2 * count]
        )


@every_set
@pytest.mark.parametrize("kind", [Format.Q8_0, Format.Q4_0])
def test_the_largest_products_do_not_saturate(name, kind):
    weights = np.ones((32, 64), np.float32)
    weights[:, ::32] = -1.01  # so that the rest get the highest code
    rows = np.array([np.ones(64), -np.ones(64), np.resize([1, -1], 64), np.resize([0.503, 0.497], 64)], np.float32)
    assert np.allclose(
        product(Cpu(ThreadPool(1), name), weights, rows, kind), rows @ weights.T, rtol=FORMATS[kind] * 1.5, atol=0.3
    )


@every_set
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("high_precision", [False, True])
def test_a_product_has_the_bits_of_the_portable_kernels(name, kind, high_precision):
    weights, rows = normal(64, 1100), normal(53, 1100) ** 3
    got, expected = (
        product(Cpu(ThreadPool(1), each), weights, rows, kind, high_precision=high_precision)
        for each in (name, "portable")
    )
    assert np.array_equal(got, expected)


@every_set
def test_a_mask_skips_whole_panels(name):
    weights, rows = normal(96, 32), normal(2, 32)
    masked = product(Cpu(ThreadPool(2), name), weights, rows, Format.Q8_0, allowed=np.array([0, 4, 0], np.uint32))
    assert np.array_equal(masked[:, 32:64], product(Cpu(ThreadPool(2), name), weights, rows, Format.Q8_0)[:, 32:64])
    assert not masked[:, :32].any() and not masked[:, 64:].any()


@every_set
@pytest.mark.parametrize("size", [1, 15, 33, 5000])
def test_passes_over_logits(name, size):
    kernels, values = _kernels.LogitKernels.on(name), np.round(normal(size) * 8, 1)
    assert kernels.highest(values) == values.max()
    assert kernels.exp_sum(values, values.max()) == pytest.approx(
        np.exp(values - values.max(), dtype=np.float64).sum(), 1e-5
    )
    assert kernels.top_k(values, 20).tolist() == np.argsort(-values, kind="stable")[:20].tolist()
    bits = np.random.default_rng(0).integers(0, 2, size + -size % 32, np.uint8)
    expected = np.where(bits[:size], values, -np.inf)
    kernels.apply_mask(values, np.packbits(bits, bitorder="little").view(np.uint32))
    assert np.array_equal(values, expected)


@every_set
@pytest.mark.parametrize("kind", [kind for kind in QUANTS if kind != "NVFP4"])  # which is laid out anew first
def test_stored_formats_keep_their_values(name, kind):
    width = 768 if BLOCKS[kind][0] > 32 else 736  # MXFP4's blocks go in pairs, so the last is alone
    data, weights = random_blocks(kind, 40, width)
    cpu, rows = Cpu(ThreadPool(2), name), np.concatenate([normal(23, width), extreme_rows(width)])
    matrix, out = cpu.allocate(40, width, Format[kind]), np.zeros((30, 64), np.float32)
    for first in (32, 0):
        cpu.pack_rows(matrix, first, data[first : first + 32].ravel(), Format[kind], grid_of(kind))
    cpu.multiply(matrix, rows, out, high_precision=True)
    assert relative_error(out[:, :40], rows @ weights.T) < 2e-4
    cpu.multiply(matrix, rows, out)
    for count in range(1, 8):  # few rows read the panel as it is, and many an unpacked copy
        cpu.multiply(matrix, rows[-count:], few := np.zeros((count, 64), np.float32))
        assert np.array_equal(few, out[-count:])
    program, cache, stream = program_of(cpu, matrix, width)
    program.keep_wanted([stream])
    cache.reserve(_kernels.PageKind.FULL, 2)
    assert np.array_equal(program.run([Span(list(range(40)), 0, [0, 1], 40)], stream), weights)


@pytest.mark.parametrize("kind", ["Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "IQ4_XS", "IQ4_NL", "Q5_1", "Q4_1"])
def test_the_usual_formats_keep_their_size(kind):
    size, length = BLOCKS[kind]
    assert 1 <= _kernels.packed_size(64, 512, Format[kind]) / (64 * 512 // size * length) < 1.04


@pytest.mark.parametrize("kind", [Format.Q6_K, Format.Q5_K, Format.Q4_K])
def test_awkward_weights_are_quantized_closely(kind):
    noise = normal(8, 300)
    outlier = np.where(np.arange(300) == 7, 20, noise[5])
    rows = [noise[0] * 1e-3, noise[1] * 1e4, abs(noise[2]), -abs(noise[3]), 0 * noise[4] + 0.3, outlier, 0 * noise[6]]
    weights, cpu = np.array(rows, np.float32), Cpu(ThreadPool(1), "portable")
    program, cache, stream = program_of(cpu, pack(cpu, weights, Format.F32, weights.shape, kind), 300)
    program.keep_wanted([stream])
    cache.reserve(_kernels.PageKind.FULL, 1)
    got = program.run([Span(list(range(7)), 0, [0], 7)], stream)[:, :300]
    assert max(map(relative_error, got[:6], weights[:6])) < 1.3 * FORMATS[kind]
    assert not got[6].any()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins threads")
def test_a_worker_runs_only_where_it_is_placed():
    processor = max(os.sched_getaffinity(0))
    pool = ThreadPool(1)
    before = set(os.listdir("/proc/self/task"))
    pool.resize(2, [[], [processor]])
    (worker,) = set(os.listdir("/proc/self/task")) - before
    eventually(lambda: os.sched_getaffinity(int(worker)) == {processor})


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [10]},
        {"start": -1},
        {"start": 64, "state": StateSpan(0, 64, 65)},
        {"wanted": 2},
        {"pages": [0, 2]},
        {"window_pages": [-1, 1]},
        {"window_pages": [0]},
        {"state": None},
        {"blocks": [(38, 42)]},
        {"rope_positions": [(1, 2, 3)] * 2},
        {"images": [(40, np.zeros((1, 32), np.float32))]},
        {"state": StateSpan(2, 40, 41)},
        {"state": StateSpan(0, 41, 41)},
        {"state": StateSpan(0, 20, 41)},
        {"state": StateSpan(0, 40, 42)},
        {"tokens": [1] * 20, "state": StateSpan(0, 40, 41)},
        {"state": StateSpan(0, 40, 41, [(41, 2)])},
        {"state": StateSpan(0, 40, 41, [(42, 1)])},
    ],
    ids=lambda change: str(change)[:110],
)
def test_indices_are_checked_before_any_memory_is_touched(change):
    cpu = Cpu(ThreadPool(1), "portable")
    program, cache, stream = program_of(cpu, pack(cpu, normal(10, 32), Format.F32, (10, 32), Format.F32), 32)
    layer = _kernels.KVLayer(1, 32, 32, False, 12, KVFormat.INT16, KVFormat.INT8, 0, True)
    program.store_kv(cache.add_kv_layer(layer), stream, stream)
    program.convolve(program.buffer(32), stream, [1.0] * 64, [], False)
    program.keep_wanted([stream])
    for kind in _kernels.PageKind:
        cache.reserve(kind, 2)
    good = Span([1], 40, [0, 1], 1, 0, [0, 1], StateSpan(0, 40, 41, [(41, 1)]))
    assert program.run([good], stream).shape == (1, 32)
    with pytest.raises(ValueError):
        program.run([good._replace(**change)], stream)
