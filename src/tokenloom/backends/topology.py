"""Which core each of the pool's threads is pinned to."""

import os
from pathlib import Path
from typing import NamedTuple

_DEVICES = Path("/sys/devices")
_FEW_THREADS = 4  # the system places so few well enough, and can move them out of the server's other threads' way
_SLOW_SHARE = 0.8  # of the fastest core's capacity; the fast cores of one chip differ by a few percent


class Core(NamedTuple):
    """They sort with the fast ones first, and a socket's side by side, since a thread helps its neighbours first."""

    is_slow: bool  # an efficiency core
    socket: int
    processors: tuple[int, ...]  # its hardware threads that this process may use


def usable_cores() -> list[Core]:
    """The physical cores that this process may run on, in order. There are none if the system does not say."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    allowed = os.sched_getaffinity(0)
    slow = _slow_processors(allowed)
    cores = set()
    for cpu in allowed:
        siblings = tuple(sorted(allowed.intersection(_numbers(cpu, "topology/thread_siblings_list"))))
        if not siblings:
            return []
        cores.add(Core(cpu in slow, max(_numbers(cpu, "topology/physical_package_id"), default=0), siblings))
    return sorted(cores)


def placement(threads: int) -> list[list[int]]:
    """Each thread's processors; or nothing, to leave the threads to the system.

    They are pinned only if there is one for each core, or for each fast core. Any other number suggests that the
    machine is shared, and two servers that pinned would pick the same cores.
    """
    cores = usable_cores()
    num_fast = sum(1 for core in cores if not core.is_slow)
    if threads <= _FEW_THREADS or threads not in (len(cores), num_fast):
        return []
    return [list(core.processors) for core in cores[:threads]]


def _slow_processors(allowed: set[int]) -> set[int]:
    """Intel's efficiency cores have a device of their own. Arm's have a lower capacity."""
    capacities = {cpu: capacity for cpu in allowed for capacity in _numbers(cpu, "cpu_capacity")}
    least = _SLOW_SHARE * max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < least} | {*_listed(_DEVICES / "cpu_atom/cpus")}


def _numbers(cpu: int, name: str) -> list[int]:
    return _listed(_DEVICES / f"system/cpu/cpu{cpu}/{name}")


def _listed(file: Path) -> list[int]:
    """The numbers in a list such as 0-3,8. There are none in a missing file, or for -1."""
    try:
        ranges = [part.split("-") for part in file.read_text().strip().split(",")]
        return [number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)]
    except (OSError, ValueError):
        return []
