"""Models that are found on disk, loaded on first use and unloaded again; who may do that; and reloading."""

import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess

import httpx
import ollama
import pytest
from huggingface_hub import constants

from support import models
from support.client import TEXT, user
from support.ollama import add_to_store
from support.pictures import disc, saved
from support.server import COMMAND, serving
from support.tiny import App
from support.waiting import eventually, soon
from tokenloom.api.keys import read_keys, reread_keys
from tokenloom.api.settings import ServerSettings
from tokenloom.cli import main
from tokenloom.models import inventory
from tokenloom.models.locate import locate

KEYS = {"api_key": ["ann", "bob"], "admin_key": ["root"]}


def ask(name, **fields):
    return {"model": name, "prompt": "a", "max_tokens": 1, **fields}


@pytest.fixture(scope="module")
def embedder():
    return locate("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture
def folder(small, hub, tmp_path):
    """It has the models a and b. The caches are empty."""
    for name in "ab":
        shutil.copytree(small, tmp_path / "models" / name)
    return tmp_path / "models"


def on_demand(folder, keep_alive=None, **server):
    return App({}, {"models_dir": [str(folder)], **server}, keep_alive=keep_alive)


def test_what_is_found_and_what_it_is_called(hub, published, folder, tmp_path):
    gguf = published[1]["m-Q4_0.gguf"]
    for name in ("top.gguf", "owner/one/x-Q4_0.gguf", "two/x-Q4_0.gguf", "two/x-Q8_0.gguf", "two/mmproj-F16.gguf"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gguf)
    (folder / "cut.gguf").write_bytes(gguf[: len(gguf) // 2])
    (folder / "b/config.json").write_text('{"model_type": "resnet"}')
    (folder / "loop").symlink_to(folder / "loop")
    found = {model.name: model.sees for model in inventory.in_folder(str(folder))}
    assert found == {"top": False, "a": False, "owner/one": False, "two/x-Q4_0": True, "two/x-Q8_0": True}

    locate("a/plain"), locate("a/gguf:q4_0"), locate("a/gguf")
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", model=gguf)
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/library/cloud/latest")
    found = {model.name: (model.description.quantization, model.aliases) for model in inventory.in_caches()}
    assert found == {
        "a/gguf:Q4_0": ("Q4_0", ()),
        "a/gguf:Q8_0": ("Q8_0", ("a/gguf",)),
        "a/plain": ("F32", ()),
        "tiny:latest": ("Q4_0", ()),
    }


@pytest.mark.anyio
async def test_whatever_is_on_disk_is_served_and_nothing_is_downloaded(hub, published, folder, small, tmp_path):
    locate("a/gguf")
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", model=published[1]["m-Q4_0.gguf"])
    hub.requests = 0
    with on_demand(folder) as app:
        assert set((await app.states()).values()) == {"listed"} and (await app.ask(TEXT, ask(None))).status == 400
        shutil.copytree(small, folder / "late")
        for typed, name in (
            ("late", "late"),
            ("A:latest", "a"),
            ("hf.co/a/gguf", "a/gguf:Q8_0"),
            ("tiny", "tiny:latest"),
        ):
            assert (await app.ask(TEXT, ask(typed))).json()["model"] == name
        assert (await app.ask(TEXT, ask(None))).json()["model"] == "tiny:latest"
        assert list((await app.states()).values()).count("ready") == 2
        for typed in ("a/plain", str(small), "../models/a", "lat"):
            missing = await app.ask(TEXT, ask(typed))
            assert missing.status == 404
        assert "did you mean late?" in missing.json()["error"]["message"] and hub.requests == 0


@pytest.mark.anyio
async def test_an_idle_model_goes_but_not_a_busy_one_and_its_counters_stay(folder):
    async def generated():
        text = b"".join((await app.ask("/metrics")).pieces).decode()
        return float(re.search(r'generation_tokens_total\{model_name="a"\} (\S+)', text)[1])

    with on_demand(folder, keep_alive=0) as app:
        busy = app.start(TEXT, ask("b", max_tokens=30_000, ignore_eos=True))
        for total in (1, 2):
            await app.ask(TEXT, ask("a"))
            await soon(lambda: app.registry.state("a") == "listed")
            assert await generated() == total
        assert app.registry.state("b") == "ready"
        await busy.hang_up()
        await soon(lambda: not app.registry.loaded)


@pytest.mark.anyio
async def test_a_key_cannot_shorten_the_stay_that_another_has_asked_for(folder):
    async def stay_after(key, **fields):
        await app.ask(TEXT, ask("a", **fields), key)
        return app.registry.directory["a"].keep_alive

    with on_demand(folder, **KEYS) as app:
        assert [await stay_after("ann"), await stay_after("ann", keep_alive="1h")] == [300, 3600]
        assert [await stay_after("bob", keep_alive=0), await stay_after("ann", keep_alive=60)] == [3600, 60]
        assert [await stay_after("ann", keep_alive=-1), await stay_after("ann")] == [math.inf] * 2
        assert await stay_after("root", keep_alive=0) == 0
        await soon(lambda: not app.registry.loaded)
        assert (await app.ask(TEXT, ask("a", keep_alive="soon"), "ann")).json()["error"]["param"] == "keep_alive"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("server", "key", "status"),
    [({}, None, 403), (KEYS, "ann", 403), (KEYS, "root", 200), ({"allow_admin": True}, None, 200)],
)
async def test_loading_unloading_and_downloading_are_for_admins(hub, folder, server, key, status):
    with on_demand(folder, **server) as app:
        await app.ask(TEXT, ask("a"), key)
        for path, body in (
            ("/models/load", {"model": "b"}),
            ("/models/unload", {"model": "a"}),
            ("/api/generate", {"model": "b", "keep_alive": 0}),
            ("/api/pull", {"model": "a/gguf:Q4_0", "stream": False}),
        ):
            assert (await app.ask(path, body, key)).status == status
        assert (bool(app.registry.loaded), bool(hub.downloads)) == (status == 403, status == 200)


@pytest.mark.anyio
async def test_unloading_waits_for_open_requests_and_an_admin_may_add_a_cached_model(hub, small):
    locate("a/plain")
    with App({"mine": small}, {"admin_key": ["root"]}) as app:
        busy = app.start(TEXT, ask("mine", max_tokens=30_000, ignore_eos=True))
        await soon(lambda: app.registry.directory["mine"].model.engine.stats.running)
        assert (await app.ask("/models/unload", {"model": "other"}, "root")).status == 404
        unloading = app.start("/models/unload", {"model": "mine"}, key="root")
        await soon(lambda: app.registry.state("mine") == "draining")
        assert not busy.task.done()
        await busy.hang_up()
        await unloading.task
        assert (await app.ask("/models/load", {"model": "a/plain"}, "root")).json()["success"]
        assert await app.states() == {"mine": "listed", "a/plain": "ready"}
        assert (await app.ask(TEXT, ask("gpt-4o"))).json()["model"] == "mine"  # as before the second came


@pytest.mark.anyio
async def test_a_pinned_model_goes_last_and_an_embedding_waits_for_no_place(folder, small, embedder):
    shutil.copytree(small, folder / "c")
    (folder / "embeds").symlink_to(embedder)
    with on_demand(folder) as app:
        for body in (ask("a", keep_alive=-1), ask("b"), ask("c")):
            await app.ask(TEXT, body)
        assert [model.name for model in app.registry.loaded] == ["a", "c"]
        open_ones = [app.start(TEXT, ask(name, max_tokens=30_000, ignore_eos=True)) for name in "ac"]
        await soon(lambda: all(model.engine.stats.running for model in app.registry.loaded))
        open_ones.append(app.start(TEXT, ask("b")))
        await soon(lambda: app.registry.state("c") == "draining")
        assert (await app.ask("/api/embed", {"model": "embeds", "input": "a"})).status == 200
        assert app.registry.state("b") == "loading"
        assert (await app.ask("/api/embed", {"model": "embeds", "input": "a", "truncate": "false"})).status == 400
        loads = await app.ask("/api/generate", {"model": "a", "options": {"num_ctx": 10**6, "top_k": 1, "num_gpu": 1}})
        assert loads.headers["x-ignored-fields"] == "options.num_gpu,options.num_ctx"
        for exchange in reversed(open_ones):
            await exchange.hang_up()


def test_a_slip_in_one_key_file_keeps_no_key_of_the_other(tmp_path):
    def labels_after(users, admins):
        (tmp_path / "users").write_text(users)
        (tmp_path / "admins").write_text(admins)
        return [each.label for each in reread_keys(settings, earlier).callers]

    settings = ServerSettings(api_key_file=str(tmp_path / "users"), admin_key_file=str(tmp_path / "admins"))
    earlier = read_keys(ServerSettings(api_key=["a"], admin_key=["b"]))
    assert labels_after("c # Cy", "# nobody") == ["Cy"] and labels_after("c c", "d # Di") == ["Di", "key-1"]


def test_every_mistyped_entry_is_reported_at_the_start(hub, small, tmp_path, capsys):
    locate("a/plain")
    entries = [f"model = '{small}'", f"model = '{small}x'", "model = 'a/plian'", "model = 'a/gguf'"]
    entries.append("model = 'a/plain'\nlora = 'x=./nowhere'")
    (tmp_path / "a.toml").write_text("".join(f"[[models]]\n{entry}\n" for entry in entries))
    hub.downloads.clear()
    assert main(["serve", "--port", "0", "--config", str(tmp_path / "a.toml")]) == 1
    first, second, third = capsys.readouterr().err.splitlines()[-3:]
    assert first.endswith(f"did you mean {small}?") and second.endswith("did you mean a/plain?")
    assert "--lora: ./nowhere" in third and not hub.downloads


def test_sighup_reloads_keys_and_models_and_a_bad_file_changes_nothing(small, tmp_path):
    keys, config = tmp_path / "keys", tmp_path / "a.toml"

    def write(key_lines, **folders):
        keys.write_text(key_lines)
        tables = (f"[[models]]\nmodel = '{path}'\nserved_model_name = '{name}'\n" for name, path in folders.items())
        config.write_text(f"api_key_file = '{keys}'\n" + "".join(tables))

    def reload():
        count = client.log.read_text().count("Reloaded")
        client.process.send_signal(signal.SIGHUP)
        eventually(lambda: client.log.read_text().count("Reloaded") > count)

    def status(key, name):
        return client.http.post(TEXT, json=ask(name), headers={"Authorization": f"Bearer {key}"}).status_code

    write("none\nold", kept=small, dropped=small)
    with serving(None, "--config", config, key=None) as client:
        with client.open_socket(TEXT, model="dropped", max_tokens=1900, n=8, ignore_eos=True, stream=True) as stream:
            answer = stream.makefile("rb")
            answer.readline()
            write("none\nnew  # Nia", kept=small, added=small)
            reload()
            assert [status("old", "kept"), status("new", "dropped"), status("new", "added")] == [401, 404, 200]
            endings = (b"data: [DONE]", b'data: {"error"')
            assert next(line for line in answer if line.startswith(endings)) == b"data: [DONE]\n"
        eventually(lambda: "Unloading dropped" in client.log.read_text())
        write("none", kept=small, typo=tmp_path / "nowhere")
        reload()
        assert [status("new", "kept"), status("none", "added")] == [401, 200]
        for broken in ("[[[", ""):  # the second would do away with the keys, and serve all that is on disk
            config.write_text(broken)
            reload()
            assert [status("new", "kept"), status("none", "added")] == [401, 200]
        assert "key=Nia" in client.log.read_text() and "The models stay as they were" in client.log.read_text()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="a named pipe holds the load up")
def test_health_answers_while_the_first_model_loads(small, tmp_path):
    os.mkfifo(template := tmp_path / "template")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with subprocess.Popen([*COMMAND, "serve", small, "--port", str(port), "--chat-template", template]) as process:
        try:
            with template.open("w") as writer:  # this returns once the load has come as far
                health = http.get("/health")
                assert (health.status_code, health.json()) == (503, {"status": "loading"})
                process.send_signal(signal.SIGHUP)
                writer.write("{{ messages[0].content }}")
            assert http.post(TEXT, json=ask(None)).status_code == http.get("/health").status_code == 200
        finally:
            process.kill()


@pytest.mark.slow
def test_standing_in_for_ollama_with_real_models(capsys):
    embedder, seer = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct"
    locate(embedder), locate(seer), locate(models.SMALL)
    flags = ("--ollama", "--ollama-port", 0, "--allow-admin", "--image-max-tokens", 64)
    with serving(None, *flags, key=None) as client:
        url = re.search(r" and (http://\S+)", client.log.read_text())[1]
        assert httpx.get(url, trust_env=False).text == "Ollama is running"
        assert httpx.get(url, headers={"Accept": "text/html"}, trust_env=False).text.startswith("<!doctype")
        origins = ("http://localhost:3000", "app://obsidian.md", "http://localhost.example", "null")
        asked = [client.http.get("/api/ps", headers={"Origin": origin}) for origin in origins]
        assert [each.status_code for each in asked] == [200, 200, 403, 403]
        assert asked[1].headers["access-control-allow-origin"] == origins[1]
        sdk = ollama.Client(url, trust_env=False)
        assert "vision" in sdk.show(seer).capabilities and sdk.show(embedder).capabilities == ["embedding"]
        assert not sdk.ps().models

        picture, options = saved(disc("red")), {"temperature": 0, "num_predict": 12}
        question = [{**user("What colour is the circle?")[0], "images": [picture]}]
        answer = sdk.chat(seer, question, options=options)
        assert "red" in answer.message.content.lower() and answer.load_duration > 0
        assert (
            sdk.generate(seer, question[0]["content"], images=[picture], options=options).response
            == answer.message.content
        )

        vectors = sdk.embed(embedder, ["A cat.", "A dog."], dimensions=384).embeddings
        assert sdk.embeddings(embedder, "A dog.").embedding == pytest.approx(vectors[1], abs=1e-6)
        as_llama_cpp = client.http.post("/embedding", json={"model": embedder, "content": "A cat."}).json()
        assert as_llama_cpp[0]["embedding"][0] == pytest.approx(vectors[0], abs=1e-6)
        with pytest.raises(ollama.ResponseError, match=r"input\[1\] has .* send truncate: true"):
            sdk.embed(embedder, ["short", "long " * 300])
        assert sdk.embed(embedder, "long " * 300, truncate=True).prompt_eval_count == 256

        assert main(["stop", embedder, "--port", str(client.port)]) == main(["ps", "--url", url]) == 0
        assert re.search(rf"UNLOADS\n{seer} +\d+ MB +2048 +in 5 minutes\n$", capsys.readouterr().out)
        assert sdk.generate(seer, keep_alive=0).done_reason == "unload" and not sdk.ps().models
        with pytest.raises(ollama.ResponseError, match=f"did you mean {models.SMALL}") as missing:
            sdk.chat("smollm2:135m", user("Hi"))
        assert missing.value.status_code == 404


@pytest.mark.anyio
async def test_a_pull_reports_its_bytes_and_the_model_is_then_served(hub, published, small, monkeypatch):
    with App({"mine": small}, {"allow_admin": True}) as app:
        lines = b"".join((await app.ask("/api/pull", {"model": "hf.co/a/gguf:Q4_0"})).pieces).splitlines()
        *_, last, success = map(json.loads, lines)
        assert last["completed"] == last["total"] == len(published[1]["m-Q4_0.gguf"]) and success == {
            "status": "success"
        }
        assert (await app.ask(TEXT, ask("hf.co/a/gguf:Q4_0"))).json()["model"] == "a/gguf:Q4_0"
        for name in ("a/nothing", str(small)):
            assert (await app.ask("/api/pull", {"model": name, "stream": False})).status == 404
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        pulls = [await app.ask("/api/pull", {"model": name, "stream": False}) for name in ("a/gguf:Q4_0", "a/plain")]
        assert [each.status for each in pulls] == [200, 502]
