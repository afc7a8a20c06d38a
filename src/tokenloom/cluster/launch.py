"""Deploys the gateway and the replicas."""

import logging
import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

from tokenloom.api.settings import ServerSettings
from tokenloom.backends.extras import require_extra
from tokenloom.backends.machine import free_memory, physical_cores
from tokenloom.cluster.gateway import Gateway
from tokenloom.cluster.replica import Replica
from tokenloom.errors import SetupError
from tokenloom.serving.settings import EngineSettings

log = logging.getLogger(__name__)

_QUIET = {"enable_access_log": False, "log_level": "WARNING"}
_UNBOUNDED = 100_000  # Serve's default of 5 open requests would starve batching; the engine has its own queue


def serve_replicas(models: Sequence[EngineSettings], settings: ServerSettings) -> None:
    """Runs until a signal comes."""
    require_extra("ray", "--replicas")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or requests would lose their log lines
    if settings.ray_address is None:  # a cluster of our own has no business on the network
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray import serve

    count = settings.replicas or 1
    threads = models[0].threads or max(physical_cores() // (1 if settings.ray_address else count), 1)
    local = {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": count * threads,
        "object_store_memory": 1 << 28,
    }
    stopped = threading.Event()
    try:
        ray.init(**({"address": settings.ray_address} if settings.ray_address else local), logging_level="warning")
        serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_QUIET)
        shared = {"threads": threads, "pin_threads": False}  # replicas on one machine would pick the same cores
        serve.run(_application(serve, [m.model_copy(update=shared) for m in models], settings), name="tokenloom")
    except Exception as error:  # Ray has no narrower one, and wraps a replica's own in a traceback
        ray.shutdown()
        raise SetupError(f"the replicas could not start: {str(error).strip().rpartition(chr(10))[2][:400]}") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: stopped.set())
    log.info("Serving %s on %d replicas at http://%s:%d", models[0].name, count, settings.host, settings.port)
    stopped.wait()
    if settings.ray_address:
        serve.delete("tokenloom")
    else:
        serve.shutdown()
    ray.shutdown()


def _application(serve: Any, models: list[EngineSettings], settings: ServerSettings) -> Any:
    """Each replica is a deployment of its own, so the gateway can pick one through Serve's stable interface."""
    common = {
        "max_ongoing_requests": _UNBOUNDED,
        "graceful_shutdown_timeout_s": settings.drain_seconds,
        "health_check_period_s": 2,
        "logging_config": _QUIET,
    }
    resources = {"num_cpus": models[0].threads, "num_gpus": settings.gpus_per_replica}
    # Each would otherwise budget the same free memory. Of another cluster's machines we know nothing.
    memory_limit = None if settings.ray_address else free_memory() // (settings.replicas or 1)
    replicas = [
        serve.deployment(Replica, name=f"replica{index}", ray_actor_options=resources, **common).bind(
            index, models, settings, memory_limit
        )
        for index in range(settings.replicas or 1)
    ]
    gateway = serve.deployment(Gateway, name="gateway", ray_actor_options={"num_cpus": 0}, **common)
    return gateway.bind(replicas, settings, max(models[0].max_num_seqs // 4, 2))
