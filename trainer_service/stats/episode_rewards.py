"""Each reward signal's sum over an episode, which may span several updates."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from trainer_service.core.arrays import Floats
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import PlayerStat
from trainer_service.core.trajectories import Trajectories


class EpisodeRewards:
    """Carries the sums of unfinished episodes from one update to the next."""

    def __init__(self) -> None:
        self._unfinished: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def add(self, trajectories: Trajectories, rewards: Mapping[str, Floats]) -> list[PlayerStat]:
        """Add one update's scaled rewards, [N] by signal name.

        Returns:
            A `Policy/<Signal> Reward` for each signal and each episode that has now finished.
        """
        serials, slots = np.unique(trajectories.episode, return_inverse=True)
        ends_episode = trajectories.rows.kind[trajectories.outcome] != RowKind.DECISION
        finished = trajectories.episode[ends_episode].tolist()
        stats = []
        for signal, reward in rewards.items():
            sums = self._unfinished[signal]
            for serial, part in zip(serials.tolist(), np.bincount(slots, reward), strict=True):
                sums[serial] = sums.get(serial, 0.0) + float(part)
            tag = f"Policy/{signal.capitalize()} Reward"
            stats += [PlayerStat(tag, sums[serial]) for serial in finished]
            self._unfinished[signal] = {
                serial: total
                for serial, total in sums.items()
                if serial in trajectories.open_episodes
            }
        return stats
