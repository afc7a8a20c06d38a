"""The contract that every backend keeps."""

import numpy as np
import pytest
import torch

from support import models
from support.fake import outcome, text_inputs
from support.gguf_files import write_gguf
from tokenloom import _kernels
from tokenloom._kernels import LogitKernels
from tokenloom.backends.ledger import MemoryLedger
from tokenloom.backends.protocol import Capacity, DeviceSampling, Span
from tokenloom.backends.torch import TorchBackend, _DeviceLogits, best_device
from tokenloom.backends.torch_sampling import sample
from tokenloom.errors import UnsupportedError
from tokenloom.options import Options
from tokenloom.serving.engine_assembly import start_engine
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.settings import EngineSettings

FIRST, SECOND = (np.random.default_rng(seed).integers(0, 300, 300).tolist() for seed in (1, 2))
BACKENDS = [f"native {name} {kind}" for name in _kernels.instruction_sets() for kind in ("none", "q8_0", "q4_0")]


BACKENDS += ["torch", pytest.param("llamacpp", marks=pytest.mark.extras)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    models.save_tiny(folder)
    return folder


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, folder):
    if request.param == "torch":
        return TorchBackend(models.checkpoint(folder), Capacity(1024), None, 2)
    if request.param == "llamacpp":
        from tokenloom.backends.llamacpp import LlamaCppBackend

        return LlamaCppBackend(models.checkpoint(write_gguf(folder, folder / "tiny.gguf")), Capacity(1024), 2, -1)
    _, name, quantization = request.param.split()
    return models.native(folder, quantization, instruction_set=name, threads=2)


def agree(backend, got, expected):
    return np.array_equal(got, expected) if backend.traits.invariant else np.allclose(got, expected, atol=0.05)


def pages_from(backend, first):
    count = -(-300 // backend.traits.cache.page_tokens)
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
    one, two, split = pages_from(backend, 0), pages_from(backend, 1), 270 // backend.traits.cache.page_tokens
    backend.copy_page(one[split], two[split])
    spans = [Span(mixed[270:], 270, one[:split] + two[split:], 10), Span(FIRST[280:285], 280, one, 5)]
    got = backend.forward(spans).logits(0, 15)
    assert agree(backend, got[:10], expected[270:]) and agree(backend, got[10:], first[280:285])


def test_a_discarded_page_can_be_used_again_and_its_neighbours_are_kept(backend):
    expected = models.logits_of(backend, FIRST)
    count = len(pages_from(backend, 0))
    kept, discarded = range(1, 2 * count, 2), range(0, 2 * count, 2)
    backend.forward([Span(FIRST[:290], 0, list(kept), 0)])
    for page in discarded:
        backend.discard_page(page)
    got = backend.forward([Span(FIRST[290:], 290, list(kept), 10), Span(FIRST, 0, list(discarded), 10)]).logits(0, 20)
    assert agree(backend, got[:10], expected[290:]) and agree(backend, got[10:], expected[290:])


def test_allowed_tokens_get_their_true_logits(backend):
    expected, allowed = models.logits_of(backend, FIRST[:5])[-1], np.zeros(10, np.uint32)
    allowed[[2, 9]] = 1
    got = backend.forward([Span(FIRST[:5], 0, [0], 1)]).logits(0, 1, allowed)[0]
    assert agree(backend, got[[64, 288]], expected[[64, 288]])


@pytest.mark.parametrize("quantization", ["none", "q8_0", "q4_0"])
def test_the_thread_count_changes_nothing(folder, quantization):
    one, five = (models.logits_of(models.native(folder, quantization, threads=n), FIRST, 50) for n in (1, 5))
    assert np.array_equal(one, five)


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "gpt2", "n_embd": 72, "n_layer": 2, "n_head": 6},
        {"kind": "mistral", "sliding_window": 40},
        {"kind": "gemma2", "sliding_window": 40, "head_dim": 16, "attn_logit_softcapping": 1.0},
        {"kind": "gpt_oss", "sliding_window": 40, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
    ],
    ids=lambda config: config["kind"],
)
def test_torch_matches_transformers_own_attention(config, tmp_path):
    expected = models.reference_logits(models.save_tiny(tmp_path, **config), FIRST)
    backend = TorchBackend(models.checkpoint(tmp_path), Capacity(), "cpu", 2)
    assert np.allclose(models.logits_of(backend, FIRST, 77), expected, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "mamba"},
        {"kind": "bloom"},
        {"kind": "gemma3_text", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ],
    ids=str,
)
def test_torch_refuses_what_a_flat_batch_would_get_wrong(config, tmp_path):
    models.save_tiny(tmp_path, **config)
    with pytest.raises(UnsupportedError):
        TorchBackend(models.checkpoint(tmp_path), Capacity(), "cpu", 2)


def test_drawing_on_the_device_picks_the_tokens_of_our_own_sampler():
    random = np.random.default_rng(0)
    rows = random.standard_normal((240, 500), np.float32) * 2
    rows[0] = np.nan
    biases = (np.array([3, 7, 3]), np.array([4, -np.inf, 1], np.float32))
    chains = [(1, 0, 1, 0), (0.3, 20, 0.7, 0), (2, 0, 1, 0.3), (1, 0, 0, 0), (0, 0, 1, 0), (1.5, 0, 0.9, 0)] * 40
    settings = [DeviceSampling(*chain, int(random.integers(2**64, dtype=np.uint64)), *biases) for chain in chains]
    ours = LogitKernels.on("portable")
    expected = [ours.sample(row.copy(), each)[0] for row, each in zip(rows, settings, strict=True)]
    assert expected[0] == -1 and len(set(expected)) > 100
    assert sample(torch.tensor(rows, device=best_device()), settings) == expected


def answers(folder, samples_on_device, requests, watch=lambda backend: None):
    backend = TorchBackend(models.checkpoint(folder), Capacity(200), "cpu", 2, samples_on_device)
    watch(backend)
    settings = EngineSettings(model="tiny")
    inputs = text_inputs(models.tokenizer_of(folder), backend.traits, settings)
    engine = start_engine(backend, settings, MemoryLedger().open("tiny", 0))
    streams = [engine.submit(inputs.prepare([RawPrompt([5, 6] * 9)], options).request) for options in requests]
    results = [outcome(stream) for stream in streams]
    engine.stop()
    return results


def test_a_request_is_sampled_on_the_device_whatever_is_beside_it(folder, monkeypatch):
    plain = Options(temperature=0, max_tokens=30, n=2, ignore_eos=True)
    penalized = Options(
        max_tokens=40, presence_penalty=1, ignore_eos=True, seed=1
    )  # with a seed it gets no drafts: a row is a token
    expected = answers(folder, False, [plain, penalized])
    copied = []

    def count_copied_rows(backend):
        real = _DeviceLogits.logits
        monkeypatch.setattr(
            _DeviceLogits,
            "logits",
            lambda self, start, stop, allowed: copied.append(stop - start) or real(self, start, stop),
        )

    assert answers(folder, True, [plain, penalized], count_copied_rows) == expected
    assert sum(copied) == 40


@pytest.mark.parametrize(("fields", "drafts"), [({}, True), ({"seed": 1}, False), ({"temperature": 0}, False)])
def test_drafts_cannot_change_an_answer_that_should_repeat(folder, fields, drafts):
    traits = TorchBackend(models.checkpoint(folder), Capacity(200), "cpu", 2).traits
    inputs = text_inputs(models.tokenizer_of(folder), traits, EngineSettings(model="tiny"))
    prepared = inputs.prepare([RawPrompt([5])], Options(prediction="a", **fields))
    assert prepared.ignored == (() if drafts else ("prediction",))
