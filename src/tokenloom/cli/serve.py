"""`tokenloom serve`."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import uvicorn

from tokenloom.api.access import is_loopback
from tokenloom.api.app import create_app
from tokenloom.api.connections import impatient_protocol, raise_file_limit
from tokenloom.api.settings import ServerSettings
from tokenloom.cli.configuration import Configuration
from tokenloom.cli.signals import RELOAD, Signals, handling
from tokenloom.errors import SetupError
from tokenloom.logs import flush_log, set_up_logging
from tokenloom.progress import progress_bar
from tokenloom.serving.registry import ModelRegistry

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.8  # for open requests to get their error
_SAVING_SECONDS = 3.0  # for cached prompts that are still on their way to the disk
_MOST_NAMES_LOGGED = 8


def run(arguments: Sequence[str]) -> int:
    config = Configuration.read(arguments)
    settings = config.settings
    set_up_logging(settings.log_level, settings.log_json)
    max_files = raise_file_limit()
    signals = Signals()
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(_bind(settings.host, port, settings)) for port in _ports(settings)]
        stack.enter_context(signals.queued(RELOAD))
        # As a container's first process, we would ignore a signal that has no handler.
        stack.enter_context(handling([signal.SIGTERM], lambda number: _exit(0)))
        _warn(config, listeners[0].getsockname()[0])
        config.check_models(but_for=settings.preloaded(config.catalog.named))  # loading those is check enough
        if settings.is_cluster:
            _serve_replicas(config, listeners[0], signals)
        else:
            _serve(config, listeners, signals, max_files)
    return 0


def _serve(config: Configuration, listeners: list[socket.socket], signals: Signals, max_files: int) -> NoReturn:
    """SIGTERM lets open requests finish, up to a limit. Ctrl-C or a second signal ends them now.

    The event loop has a thread of its own. This one loads the first models, and then only waits for signals, so it
    acts on them whatever else is stuck.
    """
    settings = config.settings
    registry = ModelRegistry(config.catalog, settings.max_loaded_models)
    registry.is_starting = True
    app = create_app(registry, settings, config.keys)
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http=impatient_protocol(settings.max_stall_seconds, max_silent=max_files // 2),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,
            ws="none",
        )
    )
    loop = (server.config.get_loop_factory() or asyncio.new_event_loop)()
    thread = threading.Thread(
        target=loop.run_until_complete, args=[server.serve(listeners)], name="tokenloom-http", daemon=True
    )
    thread.start()
    try:
        for name in settings.preloaded(config.catalog.named):
            with progress_bar(f"Loading {name}") as progress:
                registry.preload(progress, name)
    except BaseException:
        server.should_exit = server.force_exit = True
        thread.join(_LAST_WORDS_SECONDS)
        raise
    _tune_interpreter()
    registry.is_starting = False
    loop.call_soon_threadsafe(registry.watch_expiry)

    def apply(fresh: Configuration) -> None:
        app.keys = fresh.keys
        registry.max_loaded = fresh.settings.max_loaded_models
        asyncio.run_coroutine_threadsafe(registry.directory.replace_catalog(fresh.catalog), loop).result()
        log.info("Reloaded: %d keys; serving %s", len(fresh.keys.callers), _listed(registry))

    with signals.queued(signal.SIGINT, signal.SIGTERM):
        log.info("Serving %s at %s", _listed(registry), " and ".join(map(_address, listeners)))
        first = _wait_to_stop(config, signals, apply, thread.is_alive)
        server.should_exit = True
        deadline = time.monotonic() + (settings.drain_seconds if first == signal.SIGTERM else 0)
        while signals.wait(deadline - time.monotonic(), thread.is_alive) not in (None, signal.SIGINT, signal.SIGTERM):
            pass
        registry.close()
        thread.join(_LAST_WORDS_SECONDS)
        registry.finish_saving(_SAVING_SECONDS)
        _exit(1 if first is None else 0)


def _serve_replicas(config: Configuration, listener: socket.socket, signals: Signals) -> None:
    from tokenloom.cluster.launch import running_replicas

    settings = config.settings.model_copy(update={"port": listener.getsockname()[1]})
    address = _address(listener)
    # Ray takes SIGTERM for itself as it starts, so our handlers come after it.
    with (
        running_replicas(config.catalog, config.keys, settings, listener) as cluster,
        signals.queued(signal.SIGINT, signal.SIGTERM, RELOAD),
    ):

        def apply(fresh: Configuration) -> None:
            cluster.configure(fresh.catalog, fresh.keys)
            log.info("Reloaded: %d keys; %d named models", len(fresh.keys.callers), len(fresh.catalog.named))

        what = config.catalog.named[0].name if config.catalog.named else "the models on disk"
        if not cluster.has_own_proxy:
            log.warning("Ray Serve was already running on this cluster, so --host and --port have no effect")
            address = "the address of Ray Serve's proxy"
        log.info("Serving %s on %d replicas at %s", what, settings.replicas or 1, address)
        _wait_to_stop(config, signals, apply, lambda: True)


def _wait_to_stop(
    config: Configuration, signals: Signals, apply: Callable[[Configuration], None], is_running: Callable[[], bool]
) -> int | None:
    """Reloads on each SIGHUP, in a thread, since that may ask the hub. Returns the first other signal."""
    reloader = ThreadPoolExecutor(1, "tokenloom-reload")

    def reload() -> None:
        nonlocal config
        try:
            config = config.reloaded()
            apply(config)
        except Exception:
            log.exception("The reload has failed")

    while (number := signals.wait(math.inf, is_running)) is not None and number == RELOAD:
        reloader.submit(reload)
    reloader.shutdown(wait=False, cancel_futures=True)
    return number


def _warn(config: Configuration, host: str) -> None:
    if not config.keys.is_required and not is_loopback(host):
        may = "use this server" + (", and download models to it" if config.settings.allow_admin else "")
        log.warning("There is no --api-key, so anyone who can reach %s can %s", host, may)
    if config.idle_flags:
        log.info("These flags have no effect here: %s", " ".join(config.idle_flags))


def _listed(registry: ModelRegistry) -> str:
    names = registry.directory.names
    if not names:
        return "no model yet (`tokenloom pull` gets one)"
    more = len(names) - _MOST_NAMES_LOGGED
    return ", ".join(names[:_MOST_NAMES_LOGGED]) + (f" and {more} more" if more > 0 else "")


def _tune_interpreter() -> None:
    # Collections need not walk the libraries, which last as long as the process. A model that is unloaded does not
    # depend on them: its memory is freed by `close`.
    gc.freeze()
    gc.set_threshold(20_000)  # or parsing a large body spends most of its time collecting
    sys.setswitchinterval(0.001)  # the engine should not wait long for the GIL while a large request is prepared


def _exit(status: int) -> NoReturn:
    """Without waiting for other threads, which may be inside a step or a download."""
    flush_log()
    os._exit(status)


def _ports(settings: ServerSettings) -> list[int]:
    """Ray's proxy listens on only one."""
    if not settings.ollama or settings.port == settings.ollama_port != 0:
        return [settings.port]
    if settings.is_cluster:
        return [settings.port if "port" in settings.model_fields_set else settings.ollama_port]
    return [settings.port, settings.ollama_port]


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(host: str, port: int, settings: ServerSettings) -> socket.socket:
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
        advice = "; if Ollama is running, stop it first" if settings.ollama and port == settings.ollama_port else ""
        cause = getattr(error, "strerror", None) or error
        raise SetupError(f"cannot listen on {host}:{port}: {cause}{advice}") from None
    return listener
