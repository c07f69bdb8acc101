"""How stale an update's experience is."""

import logging
import math

import numpy as np

from trainer_service.core.trajectories import Trajectories

log = logging.getLogger(__name__)

_HARMFUL_LAG = 4.0  # updates


class LagMeter:
    """Measures the lag of each update, and warns once if it is large enough to slow learning."""

    def __init__(self, behavior: str, buffer_size: int, *, matters: bool = True) -> None:
        """Start with nothing measured.

        Args:
            behavior: Its name, for the warning.
            buffer_size: Its setting.
            matters: False for an algorithm that learns from old steps by design.
        """
        self._behavior, self._buffer_size = behavior, buffer_size
        self._may_warn = matters
        self.latest: float | None = None

    def measure(self, trajectories: Trajectories, version: int) -> float:
        """Return the mean number of updates since the policies that chose these actions.

        Args:
            trajectories: An update's steps.
            version: Of the policy that it starts from.
        """
        self.latest = version - float(
            np.mean(trajectories.rows.policy_version[trajectories.decision])
        )
        if self.latest > _HARMFUL_LAG and self._may_warn:
            self._may_warn = False
            agents = len(trajectories.open_episodes)
            cure = max(agents, math.ceil(self._buffer_size * self.latest / 2))
            log.warning(
                "%s learns from steps that are %.1f updates old on average, which slows learning. "
                "For its %d agents, raise buffer_size from %d to %d.",
                *(self._behavior, self.latest, agents, self._buffer_size, cure),
            )
        return self.latest
