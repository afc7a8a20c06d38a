"""`system_fingerprint` changes whenever the bits may, and not otherwise."""

import json
import shutil
from functools import partial

import pytest

from support import protocols, tiny
from support.client import CHAT, TEXT
from support.families import edit_config
from support.protocols import LLAMA, MESSAGES, RESPONSES
from support.server import ROOT
from tokenloom import _kernels
from tokenloom.options import Options
from tokenloom.serving import fingerprint
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings

write_model = partial(tiny.write_model, vocab=tiny.FEW_TOKENS)


def fingerprint_of(folder, **settings):
    model = open_loader(EngineSettings(model=str(folder), **settings)).load()
    model.close()
    return model.fingerprint


@pytest.fixture(scope="module")
def instant(tmp_path_factory):
    """In place of the shared one, so that it has the same vocabulary as the other models here."""
    return write_model(tmp_path_factory.mktemp("instant"))


@pytest.fixture(scope="module")
def usual(instant):
    return fingerprint_of(instant)


def test_what_changes_no_bit_leaves_it(instant, usual, tmp_path):
    copy = shutil.copytree(instant, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    settings = {
        "threads": 3,
        "kernels": "portable",
        "speculation": False,
        "max_num_seqs": 2,
        "kv_cache_tokens": 40_000,
        "served_model_name": "x",
        "draft_model": str(instant),
        "prefix_cache_dir": str(tmp_path),
    }
    assert fingerprint_of(copy, **settings) == usual


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_dtype": "q8_0"},
        {"quantization": "q4_0"},
        {"chat_template": "{{ messages }}"},
        {"defaults": {"top_k": 3}},
        {"kv_cache_tokens": 64},
        {"max_total_logprobs": 2000},
    ],
    ids=str,
)
def test_a_setting_that_may_changes_it(instant, usual, settings):
    assert fingerprint_of(instant, **settings) != usual


def test_another_processor_under_the_same_name_changes_it(instant):
    specs = [f"same={ROOT}/examples/processors.py:{name}" for name in ("no_repeat", "WindDown")]
    assert len({fingerprint_of(instant, logits_processor=[spec]) for spec in specs}) == 2


def test_one_weight_or_a_config_changes_it(usual, tmp_path):
    weights, config = write_model(tmp_path) / "model.safetensors", tmp_path / "config.json"
    data = bytearray(weights.read_bytes())
    data[len(data) // 2 // 4 * 4] ^= 1
    weights.write_bytes(data)
    other_weight = fingerprint_of(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 500}))
    assert len({usual, other_weight, fingerprint_of(tmp_path)}) == 3


def test_other_code_changes_it(instant, tmp_path, monkeypatch):
    (tmp_path / "serving").mkdir()
    monkeypatch.setattr(fingerprint, "__file__", str(tmp_path / "serving/fingerprint.py"))
    monkeypatch.setattr(fingerprint, "software", fingerprint.software.__wrapped__)  # without its cache
    seen = []
    for code in ("a = 1", "a = 2"):
        (tmp_path / "sampler.py").write_text(code)
        seen.append(fingerprint_of(instant))
    assert seen[0] != seen[1]


def cached_after_a_restart(folder, cache, **settings):
    model = open_loader(EngineSettings(model=str(folder), prefix_cache_dir=str(cache), **settings)).load()
    *_, (*_, finish) = model.engine.submit(model.prepare([RawPrompt([7] * 70)], Options(max_tokens=1)).request)
    model.close()
    return finish.usage.cached_tokens


def test_pages_on_disk_serve_exactly_the_servers_that_would_compute_the_same(instant, tmp_path):
    assert cached_after_a_restart(instant, tmp_path) == 0
    other_rope = write_model(tmp_path / "rope")
    edit_config(other_rope, lambda config: config | {"rope_theta": 500})
    for folder, settings in [
        (write_model(tmp_path / "weights", seed=1), {}),
        (other_rope, {}),
        (instant, {"quantization": "q4_0"}),
        (instant, {"cache_type_k": "q8_0"}),
        (instant, {"cache_type_v": "q8_0"}),
    ]:
        assert cached_after_a_restart(folder, tmp_path, **settings) == 0, (folder, settings)
    same = {"threads": 1, "kernels": "portable", "max_model_len": 100, "defaults": {"top_k": 3}}
    assert cached_after_a_restart(write_model(tmp_path / "copy"), tmp_path, **same) == 64


def test_the_chosen_kernels_are_the_samplers_too(instant):
    for name in _kernels.instruction_sets():
        model = open_loader(EngineSettings(model=str(instant), kernels=name)).load()
        (choice,) = model.prepare([RawPrompt("Hi")], Options()).request.open_choices()
        model.close()
        assert choice.params.kernels is _kernels.LogitKernels.on(name)


def test_every_route_reports_it(server):
    expected = server.http.get("/props").json()["system_fingerprint"]
    for route in (CHAT, TEXT):
        for stream in (False, True):
            assert {chunk["system_fingerprint"] for chunk in server.chunks(route, max_tokens=2, stream=stream)} == {
                expected
            }
    for route in (MESSAGES, RESPONSES, LLAMA):
        assert protocols.post(server, route, max_tokens=1).headers["x-system-fingerprint"] == expected
