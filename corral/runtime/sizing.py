"""Sharing the cores among the learner, the workers and the players."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_CORES_PER_WORKER = 4  # A worker fills one core, and its players and the learner need the others.
_MAX_LEARNER_THREADS = 8


class Sizes(NamedTuple):
    """How a run uses the machine.

    Attributes:
        cores: How many it may use.
        workers: How many run on it.
        learner_threads: torch's threads in the learner. A worker infers on one thread.
    """

    cores: int
    workers: int
    learner_threads: int


def choose_sizes(cores: int, num_envs: int, num_workers: int | None) -> Sizes:
    """Decide on workers and threads.

    Args:
        cores: From `usable_cores`.
        num_envs: How many players there are.
        num_workers: The user's wish, if any. 0 is one worker without Ray.
    """
    wanted = min(num_envs, cores // _CORES_PER_WORKER) if num_workers is None else num_workers
    workers = max(1, wanted)
    idle_cores = cores - workers - min(num_envs, cores // 2)
    return Sizes(cores, workers, min(max(1, idle_cores), _MAX_LEARNER_THREADS))


def size_lone_learner(cores: int) -> Sizes:
    """Decide on threads when workers are started elsewhere, and some may yet share the machine.

    Args:
        cores: From `usable_cores`.
    """
    return Sizes(cores, 0, min(max(1, cores // 2), _MAX_LEARNER_THREADS))


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process may really use, by its affinity and its cgroups' quotas.

    Args:
        root: Where `proc` and `sys` are mounted.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """Yield the limit, in cores, of this process's cgroup and of each one above it."""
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
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / path for path in (own, *own.parents)):
            # No limit is a missing file, "max" in version 2, or -1 in version 1.
            with suppress(OSError, ValueError):
                quota, period = (int(n) for f in files for n in (folder / f).read_text().split())
                if quota > 0:
                    yield quota / period
