"""`tokenloom serve`."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

import uvicorn

from tokenloom.api.access import is_loopback, read_keys
from tokenloom.api.app import create_app
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.flags import SettingSources
from tokenloom.engine.registry import ModelRegistry
from tokenloom.engine.settings import EngineSettings
from tokenloom.errors import SetupError
from tokenloom.logs import set_up_logging
from tokenloom.progress import progress_bar

log = logging.getLogger(__name__)

_PREPARING_THREADS = 64  # enough that large requests do not keep a small one waiting for a thread
_LAST_WORDS_SECONDS = 0.8  # for the step in progress to end, and open requests to get their error


def run(arguments: Sequence[str]) -> int:
    sources = SettingSources("serve", [EngineSettings, ServerSettings], arguments)
    settings = sources.build(ServerSettings)
    models = sources.models()
    registry = ModelRegistry(models, settings.max_loaded_models)
    set_up_logging(settings.log_level, settings.log_json)
    keys = read_keys(settings)
    listener = _bind(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    if not keys and not is_loopback(host):
        log.warning("There is no --api-key, so anyone who can reach %s can use this server", host)
    if sources.idle_flags:
        log.info("These flags have no effect here: %s", " ".join(sources.idle_flags))
    if settings.replicas or settings.ray_address:
        from tokenloom.cluster.launch import serve_replicas

        listener.close()  # Ray's proxy takes the port
        serve_replicas(models, settings.model_copy(update={"port": port, "api_key": keys, "api_key_file": None}))
        return 0
    with progress_bar(f"Loading {registry.names[0]}") as progress:
        registry.preload(progress)
    config = uvicorn.Config(
        create_app(registry, settings, keys),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,
        ws="none",
    )
    # What exists now lasts as long as the process, so collections need not walk it. And the engine should not
    # wait long for the GIL while another thread prepares a large request.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)  # or parsing a large body spends most of its time collecting
    sys.setswitchinterval(0.001)
    _Server(config, registry, settings.drain_seconds).run([listener])
    return 1  # it never started; a server that did leaves through `shutdown`


class _Server(uvicorn.Server):
    """SIGTERM lets open requests finish, up to a limit. Ctrl-C, a second signal or a dead engine ends them now."""

    def __init__(self, config: uvicorn.Config, registry: ModelRegistry, drain_seconds: float) -> None:
        super().__init__(config)
        self._registry = registry
        self._drain_seconds = drain_seconds
        self._stop, self._stop_now = asyncio.Event(), asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig != signal.SIGTERM or self._stop.is_set():
            self._loop.call_soon_threadsafe(self._stop_now.set)
        self._loop.call_soon_threadsafe(self._stop.set)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_PREPARING_THREADS))
        self._registry.on_failure = lambda: self.handle_exit(signal.SIGINT, None)
        await super().serve(sockets)

    async def main_loop(self) -> None:
        log.info("Serving %s at %s", ", ".join(self._registry.names), _address(self.servers[0].sockets[0]))
        await self._stop.wait()  # uvicorn's own loop wakes ten times a second

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing, hurried = (
            asyncio.ensure_future(super().shutdown(sockets)),
            asyncio.ensure_future(self._stop_now.wait()),
        )
        await asyncio.wait([closing, hurried], timeout=self._drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        for model in self._registry.loaded:
            model.engine.stop(0)
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        logging.shutdown()
        # A thread may still be inside a step or a large request, and there is nothing to save.
        os._exit(int(self._registry.has_failed))


def _address(listener: Any) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that a clash is reported at once."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if os.name != "nt":  # there it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}") from None
    return listener
