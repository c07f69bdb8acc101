import os

import pytest

from corral.runtime.sizing import Sizes, choose_sizes, free_memory, usable_cores


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/c/cpu.cfs_quota_us": "-1", "cpu/c/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_are_bounded_by_affinity_and_every_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(16), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "2:cpu,cpuacct:/c\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("envs", "workers", "expected"),
    [
        (4, None, Sizes(2, 1, 1)),
        (5, None, Sizes(8, 2, 2)),
        (1, None, Sizes(64, 1, 8)),
        (2, 2, Sizes(1, 2, 1)),
        (2, 0, Sizes(16, 1, 8)),
        ("auto", None, Sizes(16, 1, 4)),
    ],
)
def test_workers_go_by_the_cores_and_the_learner_gets_the_idle_cores(envs, workers, expected):
    assert choose_sizes(expected.cores, envs, workers) == expected


def test_free_memory_is_bounded_by_a_cgroup_whose_cached_files_do_not_count(tmp_path):
    files = {"sys/fs/cgroup/memory.max": "5000", "sys/fs/cgroup/memory.current": "4999"}
    for name, text in (files | {"proc/self/cgroup": "0::/a\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(1000, tmp_path) == 4000
