"""Measuring how a worker's thread spends its time."""

import time
from collections import defaultdict
from enum import Enum, auto


class Activity(Enum):
    """What the worker's thread is doing or waiting for. `WorkerTime` explains each activity."""

    ENVIRONMENT = auto()
    INFERENCE = auto()
    WAITING = auto()
    IDLE = auto()


class Stopwatch:
    """Attributes every moment to one activity.

    Attributes:
        seconds: The total for each activity, up to the last `switch`.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[Activity, float] = defaultdict(float)
        self._activity = Activity.IDLE
        self._since_s = time.perf_counter()

    def switch(self, activity: Activity) -> None:
        now_s = time.perf_counter()
        self.seconds[self._activity] += now_s - self._since_s
        self._activity = activity
        self._since_s = now_s
