"""Two teams fence in pairs: a test of self-play."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_LINES = 4
_EXCHANGES = 5


class Fencing(Scene):
    """In each exchange a fencer sees which line is open, and scores by attacking that line.

    After five exchanges, the fencer with more hits gets 1 and the other -1. The two returns cancel,
    so only the Elo rating shows progress.
    """

    spec = BehaviorSpec(
        "Fencer", (ObservationSpec("opening", (_LINES,)),), ActionSpec(0, (_LINES,))
    )
    agents_per_area = 16
    teams = 2
    max_episode_steps = _EXCHANGES
    target = 1300.0

    @override
    def allocate(self) -> None:
        self._opening = self.rng.integers(_LINES, size=self.agents)
        self._hits = np.zeros(self.agents, int)
        self._exchanges = np.zeros(self.agents, int)

    @override
    def restart(self, agents: Ints) -> None:
        self._hits[agents] = 0
        self._exchanges[agents] = 0

    @override
    def observe(self) -> tuple[Array, ...]:
        return (np.eye(_LINES)[self._opening],)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        self._hits += actions.discrete[:, 0] == self._opening
        self._exchanges += 1
        self._opening = self.rng.integers(_LINES, size=self.agents)
        opponents_hits = self._hits.reshape(-1, 2)[:, ::-1].ravel()
        lead = self._hits - opponents_hits
        is_over = self._exchanges == _EXCHANGES
        return np.sign(lead) * is_over.astype(float), is_over
