"""`tokenloom serve`."""

import contextlib
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import uvicorn

from tokenloom.api.access import is_loopback, read_keys
from tokenloom.api.app import create_app
from tokenloom.api.connections import impatient_protocol, raise_file_limit
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.flags import SettingSources
from tokenloom.errors import SetupError
from tokenloom.logs import flush_log, set_up_logging
from tokenloom.progress import progress_bar
from tokenloom.serving.registry import ModelRegistry
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.8  # for open requests to get their error
_SAVING_SECONDS = 3.0  # for cached prompts that are still on their way to the disk
_POLL_SECONDS = 0.1  # a signal that reaches another thread does not wake this one


def run(arguments: Sequence[str]) -> int:
    sources = SettingSources("serve", [EngineSettings, ServerSettings], arguments)
    settings = sources.build(ServerSettings)
    models = sources.models()
    registry = ModelRegistry(models, settings.max_loaded_models)
    set_up_logging(settings.log_level, settings.log_json)
    keys = read_keys(settings)
    max_files = raise_file_limit()
    with _bind(settings.host, settings.port) as listener:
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
        # As a container's first process, we would ignore a signal that has no handler.
        with _handling([signal.SIGTERM], lambda number: _exit(0)):
            for name in settings.preloaded(models):
                with progress_bar(f"Loading {name}") as progress:
                    registry.preload(progress, name)
            config = uvicorn.Config(
                create_app(registry, settings, keys),
                http=impatient_protocol(settings.max_stall_seconds, max_silent=max_files // 2),
                log_config=None,
                access_log=False,
                lifespan="off",
                timeout_keep_alive=75,
                ws="none",
            )
            _tune_interpreter()
            return _serve(uvicorn.Server(config), listener, registry, settings.drain_seconds)


def _tune_interpreter() -> None:
    # Collections need not walk the libraries, which last as long as the process. A model that is unloaded does not
    # depend on them: its memory is freed by `close`.
    gc.freeze()
    gc.set_threshold(20_000)  # or parsing a large body spends most of its time collecting
    sys.setswitchinterval(0.001)  # the engine should not wait long for the GIL while a large request is prepared


def _serve(server: uvicorn.Server, listener: socket.socket, registry: ModelRegistry, drain_seconds: float) -> NoReturn:
    """SIGTERM lets open requests finish, up to a limit. Ctrl-C or a second signal ends them now.

    The event loop has a thread of its own. This one only waits for signals, so it acts on them whatever else is stuck.
    """
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    thread = threading.Thread(target=server.run, args=[[listener]], name="tokenloom-http", daemon=True)

    def wait_for_signal(seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while thread.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return signals.get(timeout=_POLL_SECONDS)
        return None

    with _handling([signal.SIGINT, signal.SIGTERM], signals.put):
        log.info("Serving %s at %s", ", ".join(registry.names), _address(listener))
        thread.start()
        first = wait_for_signal(float("inf"))
        server.should_exit = True
        if first == signal.SIGTERM:
            wait_for_signal(drain_seconds)
        registry.close()
        thread.join(_LAST_WORDS_SECONDS)
        registry.finish_saving(_SAVING_SECONDS)
        _exit(1 if first is None else 0)


@contextlib.contextmanager
def _handling(numbers: Sequence[signal.Signals], handler: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda received, frame: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _exit(status: int) -> NoReturn:
    """Without waiting for other threads, which may be inside a step or a download."""
    flush_log()
    os._exit(status)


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
