import gc
import json
import os

import huggingface_hub
import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from support import families, models, vision
from support.gguf_files import write_gguf
from support.mock_hub import running_hub
from support.server import ROOT, serving
from support.tiny import FEW_TOKENS, write_model
from tokenloom.models.locate import locate

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


if "PYTEST_XDIST_WORKER" in os.environ:  # torch's spare threads would spin on the other worker's core
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--soak-seconds", type=float, default=8, help="how long the soak test runs")
    parser.addoption("--gguf", help="have the API tests serve the model as a GGUF file of this type, such as Q8_0")
    parser.addoption(
        "--real-model", default=models.SMALL, help="the model whose logits are compared with transformers'"
    )
    parser.addoption("--serve", default="", help="more flags for the server that the API tests use")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Every full collection would otherwise walk all of torch and transformers again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    """The real server, on the real model."""
    processors = [f"{name}={ROOT}/examples/processors.py:{name}" for name in ("no_repeat", "WindDown")]
    processors += [
        f"{name}={ROOT}/tests/support/processors.py:{name}" for name in ("misbehave", "Counter", "ExitsWhenMade")
    ]
    flags = [flag for spec in processors for flag in ("--logits-processor", spec)]
    model = models.SMALL
    if kind := request.config.getoption("--gguf"):
        model = write_gguf(locate(model), tmp_path_factory.mktemp("gguf") / "small.gguf", kind)
    with serving(model, "--api-key", "other", *flags, *request.config.getoption("--serve").split()) as client:
        yield client


@pytest.fixture(scope="session")
def thinker():
    """The same model under a template that can think, and call tools in Hermes' format."""
    spec = f"no_repeat={ROOT}/examples/processors.py:no_repeat,even={ROOT}/tests/support/processors.py:even"
    spec += f",Counter={ROOT}/tests/support/processors.py:Counter"
    with serving(
        models.SMALL, "--chat-template", str(ROOT / "tests/support/thinker.jinja"), "--logits-processor", spec
    ) as client:
        yield client


@pytest.fixture(scope="session")
def tokenizer():
    return models.tokenizer_of(models.SMALL)


@pytest.fixture(scope="session")
def instant(tmp_path_factory):
    """The folder of a model that loads and answers in an instant."""
    return write_model(tmp_path_factory.mktemp("instant"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The same with few tokens, for tests that load it many times."""
    return write_model(tmp_path_factory.mktemp("small"), vocab=FEW_TOKENS)


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """From a name in `families.FAMILIES` to that model's folder, and transformers' logits."""
    root = tmp_path_factory.mktemp("families")
    return lambda family: families.tiny(family, root)


@pytest.fixture(scope="session")
def seeing_family(tmp_path_factory):
    """From a name in `vision.SEEING` to that model's folder."""
    root = tmp_path_factory.mktemp("seeing")
    return lambda name: vision.tiny(name, root)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A tiny model's files, and the same as GGUF: whole, and in two parts."""
    folder, other = tmp_path_factory.mktemp("published"), tmp_path_factory.mktemp("gguf")
    models.save_tiny(folder, shard="300KB", hidden_size=256, intermediate_size=256, num_attention_heads=4)
    write_gguf(folder, other / "m-Q8_0.gguf", "Q8_0", split=True)
    write_gguf(folder, other / "m-Q8_0.gguf", "Q8_0")
    write_gguf(folder, other / "m-Q4_0.gguf", "Q4_0")
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(tokenizer.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return [{file.name: file.read_bytes() for file in each.iterdir()} for each in (folder, other)]


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """A mock of the hub that has that model, an empty cache, and an empty store of Ollama's."""
    with running_hub() as hub:
        hub.publish("a/plain", published[0] | {"consolidated.safetensors": b"unused", "pytorch_model.bin": b"unused"})
        hub.publish("a/gguf", published[1] | {"eagle3-m-Q8_0.gguf": b"unused"})
        hub.cache = tmp_path / "hub"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
