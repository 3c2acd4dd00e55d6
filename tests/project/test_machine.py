import pytest

from embedrock import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(own_groups, files):
        for name, text in {"own": own_groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    machine.total_memory.cache_clear()
    yield make
    machine.total_memory.cache_clear()


@pytest.mark.parametrize(
    ("own_groups", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "250000 100000",
                "pod/job/cpu.max": "max 100000",
                "pod/memory.max": "max",
                "pod/job/memory.max": "1000000",
                "pod/job/memory.stat": "anon 300000\nfile 600000",
            },
        ),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job\n1:name=systemd:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "1000000",
                "memory/job/memory.stat": "total_rss 300000",
            },
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_followed(container, own_groups, files):
    container(own_groups, files)
    assert (machine.usable_cores(), machine.total_memory(), machine.available_memory()) == (3, 1_000_000, 700_000)


def test_without_limits_affinity_decides(container):
    container("0::/", {})
    assert machine.usable_cores() == 64
