"""Deploys the gateway and the replicas."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from tokenloom.api.keys import Keys
from tokenloom.api.settings import ServerSettings
from tokenloom.backends.extras import require_extra
from tokenloom.backends.machine import free_memory, physical_cores
from tokenloom.cluster.gateway import Gateway
from tokenloom.cluster.replica import Replica
from tokenloom.errors import SetupError
from tokenloom.serving.catalog import Catalog

_APPLICATION = "tokenloom"
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}
_UNBOUNDED = 100_000  # Serve's default of 5 open requests would starve batching; the engine has its own queue
_REMINDER_SECONDS = 2.0
_CALL_SECONDS = 10.0


class Cluster:
    """It holds the keys and the catalog, and keeps giving them to the gateway, which Ray may have started again.

    A cluster has one Serve proxy. Unless `has_own_proxy`, that was running already, and kept its host and port.
    """

    def __init__(self, gateway: Any, catalog: Catalog, keys: Keys, threads: int, has_own_proxy: bool) -> None:
        self.has_own_proxy = has_own_proxy
        self._gateway = gateway
        self._threads = threads
        self._latest = (_for_replicas(catalog, threads), keys, 0)
        self._closed = threading.Event()
        self._send()
        threading.Thread(target=self._remind, name="tokenloom-cluster", daemon=True).start()

    def configure(self, catalog: Catalog, keys: Keys) -> None:
        self._latest = (_for_replicas(catalog, self._threads), keys, self._latest[2] + 1)
        self._send()

    def close(self) -> None:
        self._closed.set()

    def _send(self) -> None:
        self._gateway.configure.remote(*self._latest).result(timeout_s=_CALL_SECONDS)

    def _remind(self) -> None:
        while not self._closed.wait(_REMINDER_SECONDS):
            with suppress(Exception):  # the gateway is down, and is told again once it is back
                self._send()


@contextmanager
def running_replicas(
    catalog: Catalog, keys: Keys, settings: ServerSettings, listener: socket.socket
) -> Iterator[Cluster]:
    """They serve for as long as the block lasts. `listener` holds the port until Ray's proxy takes it."""
    require_extra("ray", "--replicas")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or requests would lose their log lines
    if settings.ray_address is None:  # a cluster of our own has no business on the network
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray
    from ray import serve

    count = settings.replicas or 1
    first = next(iter(catalog.named), catalog.shared)
    threads = first.threads or max(physical_cores() // (1 if settings.ray_address else count), 1)
    local = {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": count * threads,
        "object_store_memory": 1 << 28,
    }
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(**({"address": settings.ray_address} if settings.ray_address else local), logging_level="warning")
            has_own_proxy = not serve.status().proxies
            stack.callback(_withdraw, serve, has_own_proxy)
            listener.close()  # no sooner, since Ray's processes pick free ports for themselves as they start
            serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_QUIET)
            # The gateway has the stored responses, so it stays on this machine, whichever others are lost.
            here = ray.get_runtime_context().get_node_id()
            address = next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == here)
            application = _application(serve, _for_replicas(catalog, threads), settings, address)
            cluster = Cluster(serve.run(application, name=_APPLICATION), catalog, keys, threads, has_own_proxy)
        except Exception as error:  # Ray has no narrower one, and wraps a replica's own in a traceback
            cause = str(error).strip().rpartition("\n")[2][:400]
            raise SetupError(f"the replicas could not start: {cause}") from None
        stack.callback(cluster.close)
        yield cluster


def _withdraw(serve: Any, has_own_proxy: bool) -> None:
    """Serve's proxy would outlive us and keep the port, so it goes too, unless it is someone else's or in their use."""
    if has_own_proxy and serve.status().applications.keys() <= {_APPLICATION}:
        serve.shutdown()
    else:
        serve.delete(_APPLICATION)


def _for_replicas(catalog: Catalog, threads: int) -> Catalog:
    update = {"threads": threads, "pin_threads": False}  # replicas on one machine would pick the same cores
    named = tuple(each.model_copy(update=update) for each in catalog.named)
    return replace(catalog, named=named, shared=catalog.shared.model_copy(update=update))


def _application(serve: Any, catalog: Catalog, settings: ServerSettings, gateway_address: str) -> Any:
    """Each replica is a deployment of its own, so the gateway can pick one through Serve's stable interface."""
    common = {
        "max_ongoing_requests": _UNBOUNDED,
        "graceful_shutdown_timeout_s": settings.drain_seconds,
        "health_check_period_s": 2,
        "logging_config": _QUIET,
    }
    first = next(iter(catalog.named), catalog.shared)
    settings = settings.model_copy(update={"api_key": [], "admin_key": []})  # Ray keeps and shows the arguments
    resources = {"num_cpus": first.threads, "num_gpus": settings.gpus_per_replica}
    # Each would otherwise budget the same free memory. Of another cluster's machines we know nothing.
    memory_limit = None if settings.ray_address else free_memory() // (settings.replicas or 1)
    replicas = [
        serve.deployment(Replica, name=f"replica{index}", ray_actor_options=resources, **common).bind(
            index, catalog, settings, memory_limit
        )
        for index in range(settings.replicas or 1)
    ]
    place = {"num_cpus": 0, "resources": {f"node:{gateway_address}": 0.001}}
    gateway = serve.deployment(Gateway, name="gateway", ray_actor_options=place, **common)
    return gateway.bind(replicas, settings, max(first.max_num_seqs // 4, 2))
