"""Lending the learner the cores that its workers are not using."""

import os
import time

import psutil
import torch

_GLANCE_S = 0.1  # The system counts idle time in hundredths of a second.
_NEARLY_FREE = 0.25  # of a core


class SpareThreads:
    """Grows and shrinks torch's pool. Its threads spin for each other, so each needs a core."""

    def __init__(self, own: int, most: int) -> None:
        """Borrow nothing yet.

        Args:
            own: How many threads there are while the workers and their players run.
            most: The limit while they stand still.
        """
        self._own, self._most, self._free = own, most, own
        self._glance = _look()

    def borrow(self, are_workers_held: bool) -> None:
        """Take the cores that nobody on this machine is using, or give them back.

        Args:
            are_workers_held: If not, they are about to need theirs.
        """
        then_s, spare_then_s = self._glance
        if time.monotonic() - then_s >= _GLANCE_S:
            now_s, spare_s = self._glance = _look()
            self._free = int((spare_s - spare_then_s) / (now_s - then_s) + _NEARLY_FREE)
        wanted = max(self._own, min(self._free, self._most)) if are_workers_held else self._own
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)


def _look() -> tuple[float, float]:
    """Return the time, and the seconds that our cores have spent idle or on this process."""
    cores = psutil.cpu_times(percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    idle_s = sum(core.idle for number, core in enumerate(cores) if number in ours)
    return time.monotonic(), idle_s + time.process_time()
