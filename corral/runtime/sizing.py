"""Dividing the CPU cores among the learner, the workers and the players."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_CORES_PER_WORKER = 4  # One for the worker, and the rest for its players and the learner.
_MAX_LEARNER_THREADS = 8


class Sizes(NamedTuple):
    """How a run uses this machine.

    Attributes:
        cores: The number of usable cores.
        workers: The number of local workers.
        learner_threads: torch threads in the learner. A worker runs inference on one thread.
    """

    cores: int
    workers: int
    learner_threads: int


def choose_sizes(cores: int, num_envs: int, num_workers: int | None) -> Sizes:
    """Choose the numbers of workers and learner threads.

    Args:
        num_workers: `--num-workers`. None goes by the cores, and 0 is one worker without Ray.
    """
    requested = min(num_envs, cores // _CORES_PER_WORKER) if num_workers is None else num_workers
    workers = max(1, requested)
    idle_cores = cores - workers - min(num_envs, cores // 2)
    return Sizes(cores, workers, min(max(1, idle_cores), _MAX_LEARNER_THREADS))


def size_standalone_learner(cores: int) -> Sizes:
    """Size a learner without local workers. Leave half the cores for workers that may join."""
    return Sizes(cores, 0, min(max(1, cores // 2), _MAX_LEARNER_THREADS))


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores allowed by this process's CPU affinity and cgroup quotas.

    Args:
        root: The folder where `proc` and `sys` are mounted.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, _cgroup_quotas(root))]))


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU limit, in cores, of this process's cgroup and of each ancestor."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers == "":
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        cgroup = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (cgroup, *cgroup.parents)):
            # Unlimited is a missing file, "max" in cgroup v2, or -1 in cgroup v1.
            with suppress(OSError, ValueError):
                quota, period = (int(n) for f in files for n in (folder / f).read_text().split())
                if quota > 0:
                    yield quota / period
