"""Dividing the cores and the memory among the learner, the workers and the players."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import psutil

CORES_VARIABLE = "CORRAL_CORES"
"""Gives the number of cores to plan for. `corral tune` sets it to each trial's share."""

_CORES_PER_WORKER = 4  # One for the worker, and the rest for its players and the learner.
_MAX_LEARNER_THREADS = 8
_PLAYERS_SHARE_OF_MEMORY = 0.5  # of what is free, since the buffers and the players will grow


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


def choose_sizes(cores: int, num_envs: int | Literal["auto"], num_workers: int | None) -> Sizes:
    """Choose the numbers of workers and learner threads.

    Args:
        num_workers: `--num-workers`. None goes by the cores, and 0 is one worker without Ray.
    """
    if num_envs == "auto":  # The first player has a worker, and more may fill half of the cores.
        return choose_sizes(cores, cores, num_workers)._replace(workers=1)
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
    given = os.environ.get(CORES_VARIABLE, "")
    if given.isdecimal():
        return max(1, int(given))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = _read_cgroups(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = [math.ceil(quota / period) for quota, period in limits]
    return max(1, min([cores or 1, *quotas]))


def free_memory(used: int, root: Path = Path("/")) -> int:
    """Count the bytes that are available on this machine, and within any cgroup's limit.

    Args:
        used: The bytes that this run uses. A cgroup's own count would include cached files.
    """
    limits = _read_cgroups(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    free_in_cgroups = [limit - used for (limit,) in limits]
    return min([psutil.virtual_memory().available, *free_in_cgroups])


def players_that_fit(running: int) -> float:
    """Estimate how many more players the memory holds, from this process's descendants."""
    learner = psutil.Process()
    used = 1  # Bytes. Starting at 1 avoids a division by zero.
    for process in learner.children(recursive=True):
        with suppress(psutil.Error):
            used += process.memory_info().rss
    free = free_memory(used + learner.memory_info().rss)
    return _PLAYERS_SHARE_OF_MEMORY * free / (used / running)


def _read_cgroups(
    root: Path, controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yield the numbers in a limit's files, for this process's cgroup and each ancestor."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers == "":
            mount = ""
            files = v2_files
        elif controller in controllers.split(","):
            mount = controller
            files = v1_files
        else:
            continue
        cgroup = PurePosixPath(group.lstrip("/"))
        for path in (cgroup, *cgroup.parents):
            folder = root / "sys/fs/cgroup" / mount / path
            # Unlimited is a missing file, "max" in cgroup v2, or -1 in cgroup v1.
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                numbers = [int(word) for word in text.split()]
                if min(numbers) > 0:
                    yield numbers
