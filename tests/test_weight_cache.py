"""Packed weights on disk: the same bits, read once, and a miss whenever anything is wrong."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from support.fake import outcome
from support.tiny import FEW_TOKENS, write_model, write_weights
from tokenloom import _kernels
from tokenloom.backends import weight_cache
from tokenloom.backends.ledger import MemoryLedger
from tokenloom.backends.packing import Weights
from tokenloom.errors import SetupError
from tokenloom.models.weight_file import WeightFile
from tokenloom.options import Options
from tokenloom.serving import backend_selection, cache_folders
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings


class Starts:
    """Starts one small model again and again, and counts the work."""

    def __init__(self, root, monkeypatch):
        self.model = write_model(root / "model", inner=40_000, vocab=FEW_TOKENS)  # its file has several pieces
        self.parent = root / "cache"
        self.packed = self.hashed = 0
        chunks, digest = Weights._chunks, WeightFile.digest
        monkeypatch.setattr(Weights, "_chunks", lambda *given: self.count("packed") or chunks(*given))
        monkeypatch.setattr(WeightFile, "digest", lambda file: self.count("hashed") or digest(file))
        for module in (weight_cache, backend_selection, cache_folders):
            monkeypatch.setattr(module, "LEAST_CACHED_BYTES", 0)

    def count(self, name):
        setattr(self, name, getattr(self, name) + 1)

    def load(self, **settings):
        self.packed = self.hashed = 0
        given = {"model": str(self.model), "weight_cache_dir": str(self.parent), "threads": 1} | settings
        model = open_loader(EngineSettings(**given)).load()
        for thread in threading.enumerate():
            if thread.name == "tokenloom-sync":
                thread.join()
        return closing(model)

    def answer(self, **settings):
        with self.load(**settings) as model:
            return answer_of(model)

    def files(self, pattern="*.weights"):
        return sorted(self.parent.glob(f"*/{pattern}"))


def answer_of(model):
    request = model.prepare([RawPrompt([5, 6, 7])], Options(max_tokens=4, seed=1, logprobs=3)).request
    return outcome(model.engine.submit(request)), model.fingerprint


@pytest.fixture
def starts(tmp_path, monkeypatch):
    return Starts(tmp_path, monkeypatch)


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0", "none"])
def test_a_second_start_neither_packs_nor_hashes_and_has_the_same_bits(starts, quantization):
    expected = starts.answer(quantization=quantization, weight_cache=False)
    assert not starts.files("*")
    assert starts.answer(quantization=quantization) == expected and starts.packed and starts.hashed
    for name in _kernels.instruction_sets():
        assert starts.answer(quantization=quantization, kernels=name) == expected
        assert starts.packed == starts.hashed == 0


def test_the_file_is_mapped_until_the_model_is_closed_and_may_be_removed_meanwhile(starts):
    def is_mapped():
        return any(str(starts.parent) in each.path for each in psutil.Process().memory_maps())

    with starts.load() as model:
        expected = answer_of(model)
        shutil.rmtree(starts.parent)
        assert is_mapped() and answer_of(model) == expected
    assert not is_mapped()


def test_models_that_start_together_pack_once(starts):
    starts.answer()
    once = starts.packed
    shutil.rmtree(starts.parent)
    settings = EngineSettings(model=str(starts.model), weight_cache_dir=str(starts.parent))
    starts.packed = 0
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: open_loader(settings).load().close(), range(3)))
    assert starts.packed == once


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 64
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["*.weights", "*.record"])
@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 99)])
def test_a_damaged_file_is_packed_again(starts, pattern, damage):
    expected = starts.answer()
    damage(*starts.files(pattern))
    assert starts.answer() == expected and starts.packed
    assert starts.answer() == expected and not starts.packed


def test_a_copy_of_the_model_or_of_the_cache_is_checked_and_used(starts, tmp_path):
    expected = starts.answer()
    starts.model = shutil.copytree(starts.model, tmp_path / "another model")
    starts.parent = shutil.copytree(starts.parent, tmp_path / "another cache")
    assert starts.answer() == expected and starts.hashed and not starts.packed


def test_new_weights_under_the_old_name_size_and_date_are_noticed(starts, tmp_path):
    before = starts.answer()
    path = starts.model / "model.safetensors"
    status = path.stat()
    write_weights(tmp_path, seed=1, inner=40_000, vocab=FEW_TOKENS)
    path.write_bytes((tmp_path / "model.safetensors").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != starts.answer() == starts.answer(weight_cache=False)


def test_an_upgrade_writes_over_the_file(starts, monkeypatch):
    starts.answer()
    monkeypatch.setattr(cache_folders, "software", lambda: "later")
    starts.answer()
    assert starts.packed and len(starts.files()) == 1


def test_the_size_limit_removes_the_oldest_and_a_model_beyond_it_still_runs(starts):
    starts.answer()
    (first,) = starts.files()
    limit = 1.2 * first.stat().st_size / 1e9
    starts.answer(quantization="q4_0", weight_cache_gb=limit)
    (second,) = starts.files()
    assert second != first
    assert starts.answer(quantization="none", weight_cache_gb=limit) and starts.files() == [second]


def test_a_full_disk_only_costs_the_cache(starts, monkeypatch, caplog):
    def fill_up(file, chunks):
        file.write(next(iter(chunks)).data)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(weight_cache, "_write", fill_up)
    assert starts.answer() == starts.answer(weight_cache=False)
    assert "No space left" in caplog.text and not starts.files() and not starts.files("*.partial")


def test_a_folder_that_was_asked_for_has_to_work_and_the_usual_one_need_not(starts, monkeypatch):
    impossible = str(starts.model / "config.json/cache")
    with pytest.raises(SetupError, match="cannot keep a cache"):
        starts.answer(weight_cache_dir=impossible)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda: impossible)
    assert starts.answer(weight_cache_dir=None)


def test_mapped_weights_are_not_free_memory_and_replicas_divide_their_cost(monkeypatch):
    gib = 1 << 30
    monkeypatch.setattr("tokenloom.backends.machine._own_cgroups", lambda controller: [])
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10 * gib}))
    monkeypatch.setattr("tokenloom.backends.machine.own_memory", lambda: 6 * gib)
    ledger = MemoryLedger()
    account = ledger.open("mapped", 6 * gib)
    account.is_loading, account.mapped_bytes = False, 6 * gib
    assert ledger.fits(3 * gib) and not ledger.fits(4 * gib)
    ledger.process_limit, ledger.num_processes = 5 * gib, 2
    assert ledger.fits(gib) and not ledger.fits(2 * gib)
