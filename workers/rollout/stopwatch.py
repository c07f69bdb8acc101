"""Where a worker's time goes."""

import time
from collections import defaultdict
from enum import Enum, auto


class Activity(Enum):
    """What a worker's one thread is doing or waiting for. `WorkerTime` explains each."""

    ENVIRONMENT = auto()
    INFERENCE = auto()
    WAITING = auto()
    IDLE = auto()


class Stopwatch:
    """Charges every moment to one activity.

    Attributes:
        seconds: Of each, up to the last switch.
    """

    def __init__(self) -> None:
        """Start idle."""
        self.seconds = defaultdict[Activity, float](float)
        self._activity, self._since_s = Activity.IDLE, time.perf_counter()

    def switch(self, activity: Activity) -> None:
        """Charge the time from now on to something else.

        Args:
            activity: To this.
        """
        now_s = time.perf_counter()
        self.seconds[self._activity] += now_s - self._since_s
        self._activity, self._since_s = activity, now_s
