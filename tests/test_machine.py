"""The cores and the memory that cgroups allow."""

from types import SimpleNamespace

import pytest

from tokenloom.backends import machine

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
