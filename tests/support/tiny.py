"""A model that loads in an instant, with a real tokenizer; and the server's application, called in this process."""

import asyncio
import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from support.client import VOCAB
from support.models import SMALL
from tokenloom.api.app import create_app
from tokenloom.api.keys import read_keys
from tokenloom.api.settings import ServerSettings
from tokenloom.models.locate import locate
from tokenloom.serving.catalog import Catalog
from tokenloom.serving.registry import ModelRegistry
from tokenloom.serving.settings import EngineSettings

FEW_TOKENS = 512  # a vocabulary for tests that load a model many times


def write_weights(folder, seed=0, inner=32, vocab=VOCAB):
    shapes = {"model.embed_tokens": (vocab, 32), "model.norm": (32,)}
    layer = {f"self_attn.{part}_proj": (32, 32) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, 32), "mlp.up_proj": (inner, 32), "mlp.down_proj": (32, inner)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    weights = {f"{name}.weight": rng.standard_normal(shape, np.float32) * 0.3 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")  # it writes a new file, and moves that into place


def cut_tokenizer(path, size):
    """Keeps the first tokens. Reading all of them is most of the time that such a model takes to load."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    model = stored["model"]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < size}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in model["vocab"]]
    path.write_text(json.dumps(stored))


def write_model(folder, seed=0, inner=32, vocab=VOCAB):
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", "vocab_size": vocab, "hidden_size": 32, "intermediate_size": inner}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(SMALL) / name, folder / name)
    if vocab < VOCAB:
        cut_tokenizer(folder / "tokenizer.json", vocab)
    write_weights(folder, seed, inner, vocab)
    return folder


class App:
    """Use it with `with`, inside one event loop. `models` has each one's folder, by its name."""

    def __init__(self, models, server=None, **settings):
        listed = [
            EngineSettings(model=str(folder), served_model_name=name, threads=1, **settings)
            for name, folder in models.items()
        ]
        server = ServerSettings(**server or {})
        catalog = Catalog(tuple(listed), EngineSettings(model="none", threads=1, **settings), tuple(server.models_dir))
        self.registry = ModelRegistry(catalog, server.max_loaded_models)
        for name in list(models)[:1]:
            self.registry.preload(lambda share: None, name)
        self._app = create_app(self.registry, server, read_keys(server))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for model in self.registry.loaded:
            model.close(10)

    def start(self, path, body=None, reads=True, key=None):
        return Exchange(self._app, path, body, reads, key)

    async def ask(self, path, body=None, key=None):
        exchange = self.start(path, body, key=key)
        await asyncio.wait_for(exchange.task, 60)
        return exchange

    async def states(self):
        return {card["id"]: card["state"] for card in (await self.ask("/v1/models")).json()["data"]}


class Exchange:
    """One request. Unless it `reads`, the server's first write of a body never returns."""

    def __init__(self, app, path, body, reads, key):
        self.status, self.headers, self.pieces = None, {}, []
        self._reads = reads
        self._inbox = asyncio.Queue()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._inbox.put_nowait({"type": "http.request", "body": b"" if body is None else data})
        scope = {"type": "http", "method": "GET" if body is None else "POST", "path": path, "query_string": b""}
        headers = [(b"host", b"localhost"), (b"x-api-key", (key or "").encode())]
        self.task = asyncio.create_task(app(scope | {"headers": headers}, self._inbox.get, self._send))

    async def _send(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        elif self._reads:
            self.pieces.append(message["body"])
        else:
            await asyncio.Future()

    async def hang_up(self):
        self._inbox.put_nowait({"type": "http.disconnect"})
        await self.task

    def json(self):
        return json.loads(b"".join(self.pieces))
