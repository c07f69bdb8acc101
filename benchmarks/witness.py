"""What a simulation sees of any trainer's progress, as lines of JSON."""

import json
import math
import os
import time
from collections import deque
from pathlib import Path
from statistics import fmean

CURVES_VARIABLE = "CORRAL_BENCHMARK_CURVES"
"""Names the folder in which each process writes its file."""
EPISODES_VARIABLE = "CORRAL_BENCHMARK_EPISODES"
"""How many of the last episodes make the mean return."""

_SAMPLE_EVERY_S = 0.25


class Witness:
    """Appends [seconds since 1970, decisions, mean return or null] a few times a second.

    Attributes:
        returns: The last episodes' returns, which the simulation appends to.
    """

    def __init__(self, every_decisions: float = math.inf) -> None:
        """`every_decisions` makes lines more frequent, for a curve against steps."""
        self._every_decisions = every_decisions
        self._sampled_decisions = 0
        self.returns: deque[float] = deque(maxlen=int(os.getenv(EPISODES_VARIABLE, "100")))
        self._decisions = 0
        self._sampled_s = 0.0

    def count(self, decisions: int) -> None:
        """Count the actions that one step of the simulation has applied."""
        self._decisions += decisions
        now_s = time.time()
        is_due = self._decisions - self._sampled_decisions >= self._every_decisions
        if is_due or now_s - self._sampled_s >= _SAMPLE_EVERY_S:
            mean = fmean(self.returns) if len(self.returns) == self.returns.maxlen else None
            with Path(os.environ[CURVES_VARIABLE], f"{os.getpid()}.jsonl").open("a") as file:
                file.write(json.dumps([now_s, self._decisions, mean]) + "\n")
            self._sampled_s = now_s
            self._sampled_decisions = self._decisions
