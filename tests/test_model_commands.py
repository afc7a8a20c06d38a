"""`tokenloom pull`, `list` and `rm`, against a mock of the hub."""

import io
import json
import signal
import threading

import pytest

from support.ollama import add_to_store
from support.waiting import eventually
from tokenloom.cancellation import Abandoned
from tokenloom.cli import main
from tokenloom.cli.signals import handling
from tokenloom.models.hub.progress import watched


@pytest.fixture
def run(hub, capsys, monkeypatch):
    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


def listed(run):
    return [model["name"] for model in json.loads(run("list", "--json")[1])]


def test_pull_gets_a_model_and_later_its_newer_commit(hub, published, run):
    assert "tokenloom pull" in run("list")[1]
    assert run("pull", "a/plain")[0] == 0 and listed(run) == ["a/plain"]
    hub.downloads.clear()
    assert "a/plain is up to date" in run("pull", "hf.co/a/plain")[1] and not hub.downloads
    hub.publish("a/plain", published[0] | {"chat_template.jinja": b"{{ messages }}"})
    assert run("pull", "a/plain")[0] == 0 and hub.downloads == ["chat_template.jinja"]
    heading, row = run("list")[1].splitlines()
    assert heading.split()[:2] == ["NAME", "SIZE"] and row.split()[0::2][:2] == ["a/plain", "MB"]
    assert run("pull", "a/plian")[1].endswith("did you mean a/plain?\n")


def test_rm_says_what_goes_and_asks_first(hub, run):
    for name in ("a/gguf:Q4_0", "a/gguf:Q8_0", "a/plain"):
        run("pull", name)
    for typed in ("", "n\n"):
        status, said = run("rm", "a/gguf:q8_0", typed=typed)
        assert status == 1 and "m-Q8_0-00002-of-00002.gguf" in said and " MB" in said and "Q4_0" not in said
    assert run("rm", "a/gguf:8_0", "-y")[0] == 1 and len(listed(run)) == 3
    assert run("rm", "a/gguf:q8_0", typed="y\n")[0] == 0 and listed(run) == ["a/gguf:Q4_0", "a/plain"]
    assert run("rm", "a/gguf:Q4_0", "--yes")[0] == run("rm", "a/plain", "-y")[0] == 0
    assert not list(hub.cache.glob("models--*"))


def test_rm_leaves_alone_what_is_not_its_own(hub, published, run, tmp_path, monkeypatch):
    gguf = published[1]["m-Q4_0.gguf"]
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", model=gguf)
    (tmp_path / "mine.gguf").write_bytes(gguf)
    run("pull", "a/plain")
    before = set(tmp_path.rglob("*"))
    assert "`ollama rm tiny:latest`" in run("rm", "tiny", "-y")[1]
    assert "of your own" in run("rm", tmp_path / "mine.gguf", "-y")[1]
    assert "did you mean a/plain?" in run("rm", "plain", "-y")[1]
    monkeypatch.setenv("TOKENLOOM_MODEL", "a/plain")
    monkeypatch.setenv("TOKENLOOM_YES", "1")
    assert run("rm", "-y")[0] == run("rm", "a/plain")[0] == 1
    assert set(tmp_path.rglob("*")) == before and "in Ollama's store" in run("pull", "tiny")[1]


def test_ctrl_c_stops_a_download_at_its_next_piece():
    def download(bars):
        with bars(unit="B", total=0) as bar:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            eventually(lambda: bar.update(1), 5)

    def recorded(bars):
        try:
            download(bars)
        except BaseException as error:
            endings.append(type(error))

    endings = []
    with (
        handling([signal.SIGINT], lambda number: signal.default_int_handler(number, None)),
        pytest.raises(KeyboardInterrupt),
    ):
        watched(recorded, "a", 9, lambda *news: None)
    assert eventually(lambda: endings) == [Abandoned]
