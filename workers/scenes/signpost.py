"""Read a sign, walk a long featureless road, and take the fork that it named: a test of memory."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_ROAD_STEPS = range(20, 25)  # Lengths vary, so that episodes do not end together.


class Signpost(Scene):
    """The sign shows only at the first step. The right fork earns 1, and the wrong one costs 1."""

    spec = BehaviorSpec(
        "Signpost",
        (ObservationSpec("sign", (2,)), ObservationSpec("at the fork", (1,))),
        ActionSpec(0, (2,)),
    )
    agents_per_area = 16
    max_episode_steps = _ROAD_STEPS.stop + 1
    target = 0.9

    @override
    def allocate(self) -> None:
        self._way = np.zeros(self.agents, int)
        self._walked = np.zeros(self.agents, int)
        self._fork = np.zeros(self.agents, int)

    @override
    def restart(self, agents: Ints) -> None:
        self._way[agents] = self.rng.integers(2, size=len(agents))
        self._fork[agents] = 1 + self.rng.choice(_ROAD_STEPS, len(agents))
        self._walked[agents] = 0

    @override
    def observe(self) -> tuple[Array, ...]:
        walked = self._walked[:, None]
        sign = np.eye(2)[self._way] * (walked == 0)
        is_at_fork = walked == self._fork[:, None]
        return sign, is_at_fork

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        has_chosen = self._walked == self._fork
        self._walked += 1
        fork_reward = np.where(actions.discrete[:, 0] == self._way, 1.0, -1.0)
        return fork_reward * has_chosen, has_chosen
