"""The cores and the memory that this process may use, inside a container or a systemd unit too."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from tokenloom.backends.topology import usable_cores

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def physical_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(usable_cores()) or min(cores, len(os.sched_getaffinity(0)))
    for group in _own_cgroups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory(mapped_bytes: int = 0) -> int:
    """The bytes that this process could still take, if so many that it has mapped from files are to stay."""
    free: int = psutil.virtual_memory().available - mapped_bytes
    for group in _own_cgroups("memory"):
        # Past memory.high a process is throttled to a crawl, so that is as good as a limit.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit in _numbers(group / name):
                free = min(free, limit - max(_anonymous_bytes(group) + mapped_bytes, own_memory()))
    return max(free, 0)


def own_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def may_have_gpu() -> bool:
    return sys.platform != "linux" or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")))


def _own_cgroups(controller: str) -> Iterator[Path]:
    """This process's group and all that enclose it, since any of them may set a limit. Some may not be mounted."""
    for line in _lines(_MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # version 2 has one tree for all
            root = _CGROUPS
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        yield from (root / group for group in (own, *own.parents))


def _anonymous_bytes(group: Path) -> int:
    """What the group's processes hold. The page cache counts against its limit too, but gives way."""
    for line in _lines(group / "memory.stat"):
        name, _, value = line.partition(" ")
        if name in ("anon", "total_rss"):
            return int(value)
    return 0


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files. There are none in a missing one, or for "max" or -1."""
    return [int(word) for file in files for line in _lines(file) for word in line.split() if word.isdecimal()]


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text().splitlines()
    except OSError:
        return []


def return_freed_memory() -> None:
    """glibc keeps small pieces that are freed. Building a large tokenizer leaves over 100 MB of those."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
