"""Loading, failing and unloading: what happens to one model leaves the others as they are."""

import os
import sys

import psutil
import pytest

from support import models
from support.client import CHAT, TEXT, together, user
from support.fake import outcome
from support.gguf_files import write_gguf
from support.server import ROOT
from support.tiny import App, write_model, write_weights
from support.waiting import soon
from tokenloom import LLM
from tokenloom.backends import machine
from tokenloom.backends.protocol import Capacity, Span
from tokenloom.backends.runtime import current_runtime
from tokenloom.backends.torch import TorchBackend
from tokenloom.errors import SetupError
from tokenloom.options import Options
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings

pytestmark = pytest.mark.anyio
ONE_AT_A_TIME = {"max_loaded_models": 1}


def ask(name, **fields):
    return {"model": name, "prompt": "a", "max_tokens": 1, **fields}


def endless(name):
    return ask(name, max_tokens=30_000, ignore_eos=True)


def resident_megabytes():
    return psutil.Process().memory_info().rss >> 20


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced there")
@pytest.mark.parametrize(
    "change", [lambda path: write_weights(path.parent, seed=1), os.unlink], ids=["replaced", "deleted"]
)
def test_a_file_that_goes_during_a_load_gives_the_old_weights(instant, tmp_path, change):
    def logprobs(model):
        stream = model.engine.submit(
            model.prepare([RawPrompt("Hi there")], Options(prompt_logprobs=0, max_tokens=0)).request
        )
        result = outcome(stream), model.fingerprint
        model.close()
        return result

    loader = open_loader(EngineSettings(model=str(write_model(tmp_path))))
    change(tmp_path / "model.safetensors")
    assert logprobs(loader.load()) == logprobs(open_loader(EngineSettings(model=str(instant))).load())


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))


@pytest.mark.parametrize("as_gguf", [False, True])
@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 0), overwrite], ids=["truncated", "overwritten"])
def test_a_file_that_changes_during_a_load_is_refused(tmp_path, change, as_gguf):
    models.save_tiny(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "a.gguf") if as_gguf else tmp_path / "model.safetensors"
    os.utime(path, (1, 1))  # so that the write falls in another tick of the clock
    loader = open_loader(EngineSettings(model=str(path)))
    accounts = list(current_runtime().memory.accounts)
    with pytest.raises(SetupError, match="changed while it was being loaded"):
        loader.load(lambda share: change(path))
    assert set(current_runtime().memory.accounts) <= set(accounts)


@pytest.mark.parametrize("backend", ["native", "torch", pytest.param("llamacpp", marks=pytest.mark.extras)])
def test_a_loaded_model_has_no_file_mapped(tmp_path, backend):
    models.save_tiny(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "a.gguf") if backend == "llamacpp" else tmp_path
    with LLM(path, backend=backend):
        assert not [region.path for region in psutil.Process().memory_maps() if str(tmp_path) in region.path]


async def test_a_broken_model_evicts_nothing(instant, tmp_path):
    broken = {name: write_model(tmp_path / name) for name in ("model.safetensors", "tokenizer.json")}
    for name, folder in broken.items():
        os.truncate(folder / name, 1000)
    with App({"a": instant, **broken}, ONE_AT_A_TIME) as app:
        assert [(await app.ask(TEXT, ask(name))).status for name in broken] == [500, 500]
        assert list((await app.states()).values()) == ["ready", "failed", "failed"]
        assert (await app.ask("/health")).status == 200
        write_model(broken["tokenizer.json"])
        assert (await app.ask(TEXT, ask("tokenizer.json"))).status == 200


@pytest.mark.parametrize("names", ["a", "ab"])
async def test_a_failed_engine_fails_alone_and_is_loaded_again(instant, names, monkeypatch):
    with App(dict.fromkeys(names, instant)) as app:
        others = [app.start(TEXT, endless(name)) for name in names[1:]]
        await soon(lambda: len(app.registry.loaded) == len(names))
        monkeypatch.setattr(app.registry.directory["a"].model.engine._backend, "forward", lambda spans: 1 / 0)
        assert "ZeroDivisionError" in (await app.ask(TEXT, ask("a"))).json()["error"]["message"]
        assert (await app.ask("/health")).status == (200 if others else 503)
        if not others:  # no load balancer would send it a request
            await soon(lambda: app.registry.health() == "ok")
        assert (await app.ask(TEXT, ask("a"))).status == 200
        for other in others:
            assert not other.task.done()
            await other.hang_up()


async def test_a_hung_processor_shows_in_health_and_holds_up_no_other_model(instant, tmp_path):
    settings = {"logits_processor": [f"hangs={ROOT}/tests/support/processors.py:hangs"], "watchdog_seconds": 2}
    with App(dict.fromkeys("ab", instant), **settings) as app:
        hung = app.start(TEXT, ask("a", logits_processors=[{"name": "hangs", "args": {"until": str(tmp_path / "go")}}]))
        await soon(lambda: app.registry.health() == "stalled")
        health = await app.ask("/health")
        assert (health.status, health.json()) == (503, {"status": "stalled"})
        assert (await app.ask(TEXT, ask("b"))).status == 200
        (tmp_path / "go").touch()
        await hung.task
        assert (hung.status, (await app.ask("/health")).status) == (200, 200)


async def test_processors_that_hang_as_they_are_made_show_in_health_and_hold_up_nobody(instant, tmp_path):
    spec = f"hangs={ROOT}/tests/support/processors.py:HangsWhenMade"
    body = ask("a", logits_processors=[{"name": "hangs", "args": {"until": str(tmp_path / "go")}}])
    with App({"a": instant}, logits_processor=[spec], watchdog_seconds=2) as app:
        hung = [app.start(TEXT, body) for _ in range(70)]
        try:
            await soon(lambda: [each.status for each in hung].count(500) == 62)
            assert app.registry.health() == "stalled"
            assert (await app.ask(TEXT, ask("a"))).status == 200
        finally:
            (tmp_path / "go").touch()
        await soon(lambda: [each.status for each in hung].count(200) == 8)
        assert app.registry.health() == "ok"


async def test_a_stalled_model_shows_in_health_after_it_is_unloaded(instant, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.serving.registry.CLOSING_SECONDS", 0)
    settings = {"logits_processor": [f"hangs={ROOT}/tests/support/processors.py:hangs"], "watchdog_seconds": 2}
    with App(dict.fromkeys("ab", instant), ONE_AT_A_TIME, **settings) as app:
        hung = app.start(TEXT, ask("a", logits_processors=[{"name": "hangs", "args": {"until": str(tmp_path / "go")}}]))
        await soon(lambda: app.registry.health() == "stalled")
        assert (await app.ask(TEXT, ask("b"))).status == 200
        await hung.task
        assert ((await app.states())["a"], app.registry.health()) == ("listed", "stalled")
        (tmp_path / "go").touch()
        await soon(lambda: app.registry.health() == "ok")


async def test_a_stalled_reader_does_not_block_its_own_model(instant):
    with App(dict.fromkeys("ab", instant), ONE_AT_A_TIME) as app:
        stalled = app.start(CHAT, {"messages": user("Hi"), "stream": True, "ignore_eos": True}, reads=False)
        await soon(lambda: app.registry.directory["a"].model.engine.stats.paused_requests)
        other = app.start(TEXT, ask("b"))
        await soon(lambda: app.registry.state("a") == "draining")
        assert (await app.ask(TEXT, ask("a"))).status == 200
        await stalled.hang_up()
        await other.task
        assert (other.status, await app.states()) == (200, {"a": "listed", "b": "ready"})


async def test_only_the_victim_drains_and_a_hang_up_calls_that_off(instant):
    with App(dict.fromkeys("abc", instant)) as app:
        busy = [app.start(TEXT, endless(name)) for name in "ab"]
        await soon(lambda: [model.engine.stats.running for model in app.registry.loaded] == [1, 1])
        newcomer = app.start(TEXT, ask("c"))
        await soon(lambda: app.registry.state("a") == "draining")
        held = app.start(TEXT, ask("a"))
        assert (await app.ask(TEXT, ask("b"))).status == 200 and not held.task.done()
        await newcomer.hang_up()
        await held.task
        assert await app.states() == {"a": "ready", "b": "ready", "c": "listed"}
        for exchange in busy:
            await exchange.hang_up()


async def test_a_model_is_unloaded_for_memory_too(instant, monkeypatch):
    with App(dict.fromkeys("ab", instant)) as app:
        monkeypatch.setattr(machine, "free_memory", lambda mapped: 256 << 20 if app.registry.loaded else 1 << 30)
        assert (await app.ask(TEXT, ask("b"))).status == 200
        assert await app.states() == {"a": "listed", "b": "ready"}


def test_closing_frees_the_weights_with_no_garbage_collection(tmp_path):
    llm = LLM(write_model(tmp_path, inner=200_000, vocab=300), quantization="none")  # 77 MB
    before = resident_megabytes()
    llm.close()
    assert before - resident_megabytes() > 60


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take memory back only when they need it")
@pytest.mark.parametrize("kind", ["native", "torch"])
def test_a_discarded_page_leaves_memory(tmp_path, kind):
    models.save_tiny(tmp_path, head_dim=128, num_key_value_heads=6)
    backend = (
        models.native(tmp_path) if kind == "native" else TorchBackend(models.checkpoint(tmp_path), Capacity(), "cpu", 1)
    )
    backend.forward([Span([1], 0, [0], 0)])
    for page in range(1, 100):
        backend.copy_page(0, page)
    before = resident_megabytes()
    for page in range(100):
        backend.discard_page(page)
    assert before - resident_megabytes() > 90 * backend.traits.cache.full.page_bytes >> 20


def test_discarding_its_neighbours_leaves_a_page_as_it_was(tmp_path):
    models.save_tiny(tmp_path, head_dim=128, num_key_value_heads=6)
    backend = models.native(tmp_path)
    written, copied = 10, 31
    backend.forward([Span([1, 2, 3], 0, [written], 0)])
    backend.copy_page(written, copied)
    expected = backend.forward([Span([1, 2, 3, 4], 0, [0], 1)]).logits(0, 1).tolist() * 2
    for page in set(range(60)) - {written, copied}:
        backend.discard_page(page)
    assert backend.forward([Span([4], 3, [page], 1) for page in (written, copied)]).logits(0, 2).tolist() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take memory back only when they need it")
def test_a_huge_page_is_not_split_while_part_of_it_is_in_use(tmp_path):
    """Taking the part again would fault once for each 4 KB."""
    import resource

    models.save_tiny(tmp_path, head_dim=128, num_key_value_heads=6)
    backend = models.native(tmp_path)
    for page in range(1, 100):
        backend.copy_page(0, page)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for page in range(1, 100, 2):
        backend.discard_page(page)
        backend.copy_page(0, page)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 100


def test_models_take_turns_on_one_pool_of_threads(instant):
    with LLM(instant, threads=5) as first:
        expected = first.complete("Hi", seed=1, max_tokens=40)
        threads = psutil.Process().num_threads()
        with LLM(instant, threads=5) as second, LLM(instant, threads=3) as third:
            second.complete("Hi", max_tokens=1)
            assert psutil.Process().num_threads() - threads <= 2  # their two engines
            answers = together(
                *(lambda llm=llm: llm.complete("Hi", seed=1, max_tokens=40) for llm in (first, second, third))
            )
        assert {answer.text for answer in answers} == {expected.text}
