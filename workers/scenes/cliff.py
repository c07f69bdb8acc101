"""Climb a cliff whose only reward is at the top: a test of curiosity."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_HOLDS = 3
_FIRM_HOLD = np.array([2, 0, 1, 1, 0, 2, 2, 1, 0, 0, 2, 1, 2, 0])  # at each ledge
_TOP = len(_FIRM_HOLD)


class Cliff(Scene):
    """At each ledge one hold leads up, and the other two drop the climber to the ground.

    The top earns 1. Chance gets there about once in ten million steps.
    """

    spec = BehaviorSpec("Cliff", (ObservationSpec("ledge", (_TOP + 1,)),), ActionSpec(0, (_HOLDS,)))
    agents_per_area = 16
    max_episode_steps = 40
    target = 0.9

    @override
    def allocate(self) -> None:
        self._ledge = np.zeros(self.agents, int)

    @override
    def restart(self, agents: Ints) -> None:
        self._ledge[agents] = 0

    @override
    def observe(self) -> tuple[Array, ...]:
        return (np.eye(_TOP + 1)[self._ledge],)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        is_firm = actions.discrete[:, 0] == _FIRM_HOLD[self._ledge]
        self._ledge = np.where(is_firm, self._ledge + 1, 0)
        is_on_top = self._ledge == _TOP
        return is_on_top.astype(float), is_on_top
