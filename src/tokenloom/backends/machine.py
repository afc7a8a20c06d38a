"""The cores and the memory that this process may use, inside a container too."""

import math
import os
import sys
from pathlib import Path

import psutil

from tokenloom.errors import SetupError

_CGROUP = Path("/sys/fs/cgroup")
_RESERVE = 256 << 20  # for activations, the tokenizer and requests


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # no such file, or "max"
        return []


def physical_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        try:
            lists = (Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in allowed)
            cores = len({path.read_text() for path in lists})
        except OSError:
            cores = min(cores, len(allowed))
    quota = _numbers(_CGROUP / "cpu.max") or [
        number for name in ("quota", "period") for number in _numbers(_CGROUP / f"cpu/cpu.cfs_{name}_us")
    ]
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 and quota[0] > 0 else cores


def may_have_gpu() -> bool:
    return sys.platform != "linux" or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")))


def free_memory() -> int:
    limits = _numbers(_CGROUP / "memory.max") + _numbers(_CGROUP / "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


def cache_pages(name: str, weight_bytes: int, page_bytes: int, wanted: int) -> int:
    """How many of the wanted pages fit beside the weights. It raises if not even one does."""
    free = free_memory()
    remaining_tokens = int((free - weight_bytes - _RESERVE) * 0.8) // page_bytes
    if remaining_tokens < 1:
        needed = (weight_bytes + _RESERVE + page_bytes) / 1e9
        raise SetupError(f"{name} needs {needed:.1f} GB of memory, and {free / 1e9:.1f} GB is free")
    return min(remaining_tokens, wanted)
