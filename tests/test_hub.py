"""Finding a model on the hub, with its real client against a mock of it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from support.mock_hub import TOKEN
from tokenloom import LLM
from tokenloom.errors import SetupError
from tokenloom.models.file_names import choose_gguf
from tokenloom.models.hub.names import HubName, parse_hub_name
from tokenloom.models.locate import Wanted, locate, open_checkpoint
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings


def split(stem, count):
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


DRAFTS = [f"{kind}-m-{quant}.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark") for quant in ("Q8_0", "Q4_0")]
IN_FOLDERS = ["m-mtp-Q8_0.gguf", "mmproj-Q8_0.gguf", *split("Q3_K_M/m-Q3_K_M", 3), *split("Q8_0/m-Q8_0", 2)]


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (["m-mxfp4.gguf", "imatrix.gguf", *DRAFTS], None, ["m-mxfp4.gguf"]),
        (["m-Q8_0.gguf", *DRAFTS], "Q4_0", []),
        (["m-Q8_0.gguf", *DRAFTS], "mtp-m-Q4_0.gguf", ["mtp-m-Q4_0.gguf"]),
        (["m-BF16.gguf", "m-Q8_0.gguf", "m-IQ4_K_M.gguf", "m.q4_k_m.gguf"], None, ["m.q4_k_m.gguf"]),
        (["m-BF16.gguf", "m-F16.gguf"], "f16", ["m-F16.gguf"]),
        (["m-BF16.gguf"], "F16", ["m-BF16.gguf"]),
        (["m-Q4_K_M-imat.gguf", "m-Q4_K_S.gguf"], "Q4_K_M", ["m-Q4_K_M-imat.gguf"]),
        (["m-Q2_K_L.gguf", "m-UD-Q2_K_XL.gguf"], "Q2_K", []),
        (["m-Q2_K_L.gguf", "m-UD-Q2_K_XL.gguf"], "Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        (["m.imatrix.gguf", "m-Q4_0-imatrix.gguf"], None, ["m-Q4_0-imatrix.gguf"]),
        (["m-Q4_0.gguf", "m-Q4_0-imatrix.gguf"], "Q4_0", ["m-Q4_0.gguf"]),
        (["m-MTP-Q8_0.gguf"], None, ["m-MTP-Q8_0.gguf"]),
        (IN_FOLDERS, None, ["Q8_0/m-Q8_0-00001-of-00002.gguf"]),
        (IN_FOLDERS, "Q3_K_M", ["Q3_K_M/m-Q3_K_M-00001-of-00003.gguf"]),
    ],
)
def test_a_quant_picks_what_llama_cpp_would(names, quant, chosen):
    assert choose_gguf(names, quant) == choose_gguf(names[::-1], quant) == chosen


def test_only_a_draft_may_be_an_mtp_head():
    assert choose_gguf(["m-Q8_0.gguf", *DRAFTS], "Q4_0", accepts_mtp=True) == ["mtp-m-Q4_0.gguf"]


@pytest.mark.parametrize(
    ("typed", "parsed"),
    [
        ("a/b:latest", {}),
        ("hf.co/a/b:Q4_K_M", {"quant": "Q4_K_M"}),
        ("https://huggingface.co/a/b/", {}),
        ("hf://a/b@dev/x/m.gguf", {"revision": "dev", "file": "x/m.gguf"}),
        ("hf.co/a/b/blob/main/x/LICENSE", {"revision": "main", "folder": "x/"}),
        ("https://huggingface.co/a/b/tree/4.0bpw", {"revision": "4.0bpw"}),
        ("https://huggingface.co/a/b/tree/main/Q8_0", {"revision": "main", "folder": "Q8_0/"}),
        ("huggingface.co/a/b/blob/refs%2Fpr%2F1/config.json", {"revision": "refs/pr/1"}),
        (
            "https://huggingface.co/a/b/resolve/main/x/m%201.gguf?download=true",
            {"revision": "main", "file": "x/m 1.gguf"},
        ),
        ("https://huggingface.co/a/b?show_file_info=m.gguf#usage", {"file": "m.gguf"}),
    ],
)
def test_names_and_addresses(typed, parsed):
    assert parse_hub_name(typed) == HubName("a/b", **parsed)


def check(model, **settings):
    return open_loader(EngineSettings(model=model, **settings))


def weights_in(names):
    return sorted(name for name in names if name.endswith((".gguf", ".safetensors", ".bin")))


@pytest.mark.parametrize(
    ("model", "settings", "fetched"),
    [
        ("a/gguf", {}, split("m-Q8_0", 2)),
        ("hf.co/a/gguf:q4_0", {}, ["m-Q4_0.gguf"]),
        ("a/gguf", {"hf_file": "m-Q8_0.gguf"}, ["m-Q8_0.gguf"]),
        ("https://huggingface.co/a/gguf/blob/main/m-Q8_0-00002-of-00002.gguf", {}, split("m-Q8_0", 2)),
        ("a/plain", {}, None),
    ],
)
def test_one_copy_is_downloaded_and_then_found_with_no_network(hub, published, model, settings, fetched):
    with LLM(model, **settings) as llm:
        assert llm.complete("1", max_tokens=2, ignore_eos=True).finish_reason == "length"
    assert weights_in(hub.downloads) == (fetched or weights_in(published[0]))
    hub.requests = 0
    check(model, **settings)
    assert hub.requests == 0


def test_one_mmproj_is_fetched_from_the_models_own_commit_when_it_is_asked_for(hub, published):
    projectors = {"mmproj-F32.gguf": b"wide", "mmproj-F16.gguf": b"usual"}
    hub.publish("a/sees", {"Q4_0/m-Q4_0.gguf": published[1]["m-Q4_0.gguf"], **projectors})
    check("a/sees")  # a model whose vocabulary has no tokens for images
    assert weights_in(hub.downloads) == ["Q4_0/m-Q4_0.gguf"]
    hub.publish("a/sees", {"mmproj-F16.gguf": b"newer"})
    assert [path.read_bytes() for path in open_checkpoint("a/sees").projectors()] == [b"usual"]
    hub.requests = 0
    assert [path.name for path in open_checkpoint("a/sees:Q4_0").projectors()] == ["mmproj-F16.gguf"]
    assert hub.requests == 0


def test_a_download_brings_the_additional_chat_templates(hub, published):
    hub.publish("a/tools", published[0] | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"})
    assert open_checkpoint("a/tools").chat_templates["tool_use"] == "{{ tools }}"


def test_the_copy_that_the_cache_has_is_the_one_used(hub):
    whole = locate("a/gguf", Wanted(file="m-Q8_0.gguf"))
    assert locate("a/gguf:Q8_0") == whole


def test_a_revision_is_a_model_of_its_own(hub, published):
    hub.publish("a/branches", {"README.md": b"See the branches."})
    hub.publish("a/branches", published[0], "4.0bpw")
    with pytest.raises(SetupError, match=r"no model in safetensors or GGUF.*its branches: 4.0bpw"):
        check("a/branches")
    assert locate("a/branches", Wanted("4.0bpw")) == locate("https://huggingface.co/a/branches/tree/4.0bpw")
    check("a/branches", revision="4.0bpw")
    with pytest.raises(
        SetupError, match=r"no branch, tag or commit 9bpw; --revision picks one of its branches: 4.0bpw, main"
    ):
        check("a/branches", revision="9bpw")


@pytest.mark.parametrize("leaves_a_listing", [True, False])
def test_a_cache_without_the_template_gets_it_from_the_same_commit(hub, published, leaves_a_listing):
    huggingface_hub.snapshot_download("a/plain", allow_patterns=["*.json", "model*.safetensors"])
    if not leaves_a_listing:
        shutil.rmtree(hub.cache / "models--a--plain/trees")
    hub.publish("a/plain", published[0] | {"chat_template.jinja": b"newer"})
    hub.downloads.clear()
    assert open_checkpoint("a/plain").chat_templates == {"default": published[0]["chat_template.jinja"].decode()}
    assert hub.downloads == ["chat_template.jinja"]


def test_a_cache_that_can_run_does_so_offline(hub, monkeypatch, caplog):
    huggingface_hub.snapshot_download("a/plain", allow_patterns=["*.json", "model*.safetensors"])
    locate("a/gguf:Q4_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    check("a/plain")
    assert locate("a/gguf").name == "m-Q4_0.gguf"
    assert caplog.text.count("may not be all that the hub has") == 2


@pytest.mark.parametrize("model", ["a/plain", "a/gguf"])
def test_an_interrupted_download_is_completed(hub, published, model):
    last = weights_in(published[0])[-1] if model == "a/plain" else split("m-Q8_0", 2)[-1]
    hub.broken.add(last)
    with pytest.raises(SetupError, match="could not be downloaded"):
        check(model)
    hub.broken.clear()
    hub.downloads.clear()
    check(model)
    assert last in hub.downloads and "config.json" not in hub.downloads


def test_a_missing_shard_is_fetched_though_nothing_lists_it(hub, published):
    files = {name: data for name, data in published[0].items() if "index" not in name}
    hub.publish("a/shards", files)
    last = weights_in(files)[-1]
    for name in files.keys() - {last}:
        huggingface_hub.hf_hub_download("a/shards", name)
    check("a/shards")
    assert hub.downloads[-1] == last


def test_a_model_of_an_earlier_commit_is_found_offline(hub, published, monkeypatch):
    first = locate("a/gguf:Q4_0")
    hub.publish("a/gguf", published[1] | {"README.md": b"newer"})
    locate("a/gguf:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("a/gguf:Q4_0") == first


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda files: with_config(files, quantization_config={"quant_method": "hqq"}),
            "hqq, which is not supported; use",
        ),
        (lambda files: with_config(files, model_type="t5"), "t5 is not a causal language model"),
        (lambda files: with_config(files, model_type="unheard_of"), "unheard_of.*a GGUF file of it may run"),
        (lambda files: with_config(files, intermediate_size=7), "does not match its config"),
        (lambda files: {name: files[name] for name in files if name != "tokenizer.json"}, "no tokenizer.json"),
        (lambda files: {name: files[name] for name in files if "00002-of" not in name}, "incomplete: it has no model-"),
        (lambda files: {"config.json": files["config.json"], "pytorch_model.bin": b"x"}, "pickles are never opened"),
        (lambda files: {f"8bpw/{name}": data for name, data in files.items()}, "one in hf.co/a/bad/tree/main/8bpw"),
        (lambda files: {name: data[:-9] if "00002-of" in name else data for name, data in files.items()}, "truncated"),
        (lambda files: {"m.gguf": b"version https://git-lfs"}, "not a GGUF file"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_downloaded(hub, published, change, message):
    hub.publish("a/bad", change(published[0]))
    with pytest.raises(SetupError, match=message):
        check("a/bad")
    assert weights_in(hub.downloads) == []


@pytest.mark.parametrize(
    ("model", "settings", "advice"),
    [("a/plain", {}, "with --quantization q5_k its weights"), ("a/gguf", {}, "--hf-file m-Q4_0.gguf is")],
)
def test_what_cannot_fit_is_refused_with_what_would(hub, monkeypatch, model, settings, advice):
    monkeypatch.setattr("tokenloom.backends.ledger.MemoryLedger.room_alone", lambda self: 1_050_000)
    with pytest.raises(SetupError, match=f"GB of memory.*{advice}"):
        check(model, **settings)
    assert weights_in(hub.downloads) == []


def test_a_full_disk_is_named_before_the_download(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SetupError, match="GB free; HF_HOME moves it"):
        check("a/gguf")
    assert hub.downloads == []


@pytest.mark.parametrize("model", ["a/plain", "a/gguf"])
def test_a_mirror_that_serves_no_ranges_still_works(hub, model):
    hub.serves_ranges = False
    assert check(model).weight_bytes > 0


def test_a_token_opens_gated_and_private_models(hub, monkeypatch):
    hub.gated.add("a/gguf")
    hub.private.add("a/plain")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert check("a/gguf").weight_bytes > 0 and check("a/plain").weight_bytes > 0


def test_a_template_can_come_from_a_repository(hub):
    hub.publish("a/template", {"chat_template.jinja": b"{{ messages[0].content }}!", "model.safetensors": b"unused"})
    with LLM("a/gguf", chat_template="hf.co/a/template") as llm:
        assert llm.chat("a", max_tokens=1).usage.prompt_tokens == 2
    assert "model.safetensors" not in hub.downloads


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.mark.parametrize(
    ("model", "environment", "message"),
    [
        ("a/plain", {}, "a/plain is gated: accept its terms"),
        pytest.param("a/gguf", {}, "a/gguf is gated: accept its terms", marks=pytest.mark.slow),
        ("a/secret", {}, "no such folder or hub model (set HF_TOKEN if it is private)"),
        pytest.param("a/plian", {}, "a/plian: no such folder or hub model", marks=pytest.mark.slow),
        ("a/gguf:Q2_K", {}, "no GGUF file for Q2_K; it has: m-Q4_0.gguf, m-Q8_0.gguf"),
        ("a/plain", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
        ("a/plain", {"HF_ENDPOINT": closed_port()}, "could not be downloaded"),
    ],
    ids=["gated", "gated gguf", "private", "mistyped", "no quant", "offline", "unreachable"],
)
def test_each_failure_is_one_clear_line(hub, published, tmp_path, model, environment, message):
    hub.publish("a/secret", published[0])
    hub.private.add("a/secret")
    hub.gated |= {"a/plain", "a/gguf"}
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(hub.cache), **environment}
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--port", "0", "--log-level", "warning"]
    done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line
