"""`tokenloom serve`."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from types import FrameType

import uvicorn

from tokenloom.api.access import read_keys
from tokenloom.api.app import create_app
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.flags import Sources
from tokenloom.cli.terminal import progress_bar, set_up_logging
from tokenloom.engine.catalog import Catalog
from tokenloom.engine.settings import EngineSettings
from tokenloom.events import SetupError

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.8  # for the step in progress to end, and open requests to get their error


def run(arguments: Sequence[str]) -> int:
    sources = Sources("serve", [EngineSettings, ServerSettings], arguments)
    settings = sources.build(ServerSettings)
    catalog = Catalog(sources.models(), settings.max_loaded_models)
    set_up_logging(settings.log_level)
    keys = read_keys(settings)
    listener = _bind(settings.host, settings.port)
    with progress_bar(f"Loading {catalog.names[0]}") as progress:
        catalog.preload(progress)
    if sources.idle_flags:
        log.info("These flags have no effect on this backend: %s", " ".join(sources.idle_flags))
    host, port = listener.getsockname()[:2]
    if not keys and not ipaddress.ip_address(host).is_loopback:
        log.warning("There is no --api-key, so anyone who can reach %s can use this server", host)
    config = uvicorn.Config(
        create_app(catalog, settings, keys),
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=75,
        ws="none",
    )
    # What exists now lasts as long as the process, so collections need not walk it. And the engine should not
    # wait long for the GIL while another thread prepares a large request.
    gc.freeze()
    sys.setswitchinterval(0.001)
    log.info("Serving %s at http://%s:%d", ", ".join(catalog.names), f"[{host}]" if ":" in host else host, port)
    _Server(config, catalog).run([listener])
    return 1  # it never started; a server that did leaves through `shutdown`


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, catalog: Catalog) -> None:
        super().__init__(config)
        self._catalog = catalog
        self._stop = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._catalog.on_failure = lambda: self.handle_exit(signal.SIGINT, None)
        await super().serve(sockets)

    async def main_loop(self) -> None:
        await self._stop.wait()  # uvicorn's own loop wakes ten times a second

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for model in self._catalog.loaded:
            model.engine.stop(0)
        closing = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        logging.shutdown()
        # A thread may still be inside a step or a large request, and there is nothing to save.
        os._exit(int(self._catalog.has_failed))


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
