"""The cores and the memory that cgroups allow, and where threads are pinned."""

from types import SimpleNamespace

import pytest

from tokenloom.backends import machine, topology

GB = 10**9
UNIT = "system.slice/tokenloom.service"
CASES = {
    "version 2, in a systemd unit": (
        f"0::/{UNIT}",
        {f"{UNIT}/memory.max": 2 * GB, f"{UNIT}/cpu.max": "100000 100000", "system.slice/memory.max": "max"},
    ),
    "version 2, limited further up": (
        f"0::/{UNIT}",
        {"system.slice/memory.high": 2 * GB, "system.slice/cpu.max": "50000 100000", f"{UNIT}/cpu.max": "max 100000"},
    ),
    "version 2, beside another process": (
        "0::/pod/ours",
        {"pod/memory.max": 3 * GB, "pod/memory.stat": f"anon {GB}\nfile {GB}", "pod/cpu.max": "1 1"},
    ),
    "version 2, in a container": ("0::/", {"memory.max": 2 * GB, "cpu.max": "100000 100000"}),
    "version 1, under Slurm": (
        "4:memory:/slurm/job\n2:cpu,cpuacct:/slurm/job\n0::/",
        {
            "memory/slurm/job/memory.limit_in_bytes": 2 * GB,
            "cpu/slurm/job/cpu.cfs_quota_us": 100000,
            "cpu/slurm/job/cpu.cfs_period_us": 100000,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
    "version 1, in a container that sees only its own": (
        "4:memory:/docker/abc\n2:cpu:/docker/abc",
        {"memory/memory.limit_in_bytes": 2 * GB, "cpu/cpu.cfs_quota_us": 1000, "cpu/cpu.cfs_period_us": 1000},
    ),
}


@pytest.fixture
def limits_under(tmp_path, monkeypatch):
    """On a machine with 8 cores and 64 GB."""

    def limits(membership, files):
        for name, value in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        return machine.physical_cores(), machine.free_memory()

    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "own_memory", lambda: 0)
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    return limits


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(limits_under, case):
    assert limits_under(*CASES[case]) == (1, 2 * GB)


def test_another_groups_limits_do_not(limits_under):
    assert limits_under("0::/ours", {"theirs/memory.max": GB, "theirs/cpu.max": "1 1"}) == (8, 64 * GB)


def test_only_the_cores_of_the_affinity_mask_count(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0}, raising=False)
    assert machine.physical_cores() == 1


def chip(siblings, socket=lambda cpu: 0, capacity=lambda cpu: 1024):
    """The files that Linux has for cores with these hardware threads."""
    files = {}
    for core in siblings:
        for cpu in core:
            folder = f"system/cpu/cpu{cpu}"
            files[f"{folder}/topology/thread_siblings_list"] = "-,"[core[-1] > core[0] + 1].join(map(str, core))
            files[f"{folder}/topology/physical_package_id"] = socket(cpu)
            files[f"{folder}/cpu_capacity"] = capacity(cpu)
    return files


FAST = [[cpu, cpu + 1] for cpu in range(0, 12, 2)]
SLOW = [[cpu] for cpu in range(12, 16)]
LAPTOP = chip(FAST + SLOW) | {"cpu_atom/cpus": "12-15"}
TWO_SOCKETS = chip([[cpu, cpu + 8] for cpu in range(8)], socket=lambda cpu: cpu % 2)
ARM = chip([[cpu] for cpu in range(16)], lambda cpu: -1, lambda cpu: 400 if cpu < 10 else 1024 - cpu)


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "expected"),
    [
        (LAPTOP, range(16), 10, FAST + SLOW),
        (LAPTOP, range(16), 6, FAST),
        (LAPTOP, range(16), 5, []),
        (LAPTOP, range(8), 4, []),
        (TWO_SOCKETS, range(16), 8, [[cpu, cpu + 8] for cpu in (0, 2, 4, 6, 1, 3, 5, 7)]),
        (TWO_SOCKETS, range(6), 6, [[cpu] for cpu in (0, 2, 4, 1, 3, 5)]),
        (TWO_SOCKETS, range(16), 16, []),
        (ARM, range(16), 6, [[cpu] for cpu in range(10, 16)]),
        ({}, range(16), 16, []),
    ],
)
def test_threads_are_pinned_fast_cores_first_and_socket_by_socket(
    files, allowed, threads, expected, tmp_path, monkeypatch
):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(allowed), raising=False)
    assert topology.placement(threads) == expected
