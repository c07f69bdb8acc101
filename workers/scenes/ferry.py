"""Sail to a pier and unload at the right crane: hybrid actions, a mask and two sensors."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.protocol import PlayerStat
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_CRANES = 3
_SAIL_ON = 0  # the discrete choice that unloads nothing; choice 1 + i unloads at crane i
_TOP_SPEED = 0.25  # distance per step, along each axis
_MOORING_DISTANCE = 0.2
_STEP_COST = 0.01


class Ferry(Scene):
    """The right crane earns 1, a wrong one costs 0.5, and each step costs 0.01.

    The cranes are masked until the ferry is at the pier. The environment parameter `distance` is
    how far from the pier the ferry starts.
    """

    spec = BehaviorSpec(
        "Ferry",
        (ObservationSpec("cargo", (_CRANES,)), ObservationSpec("position", (2,))),
        ActionSpec(2, (1 + _CRANES,)),
    )
    agents_per_area = 16
    max_episode_steps = 40
    target = 0.85

    @override
    def allocate(self) -> None:
        self._position = np.zeros((self.agents, 2))  # relative to the pier
        self._cargo = np.zeros(self.agents, int)  # the index of the right crane

    @override
    def restart(self, agents: Ints) -> None:
        bearing = self.rng.uniform(0, 2 * np.pi, len(agents))
        distance = self.parameters.sample("distance", 1.0, len(agents))
        direction = np.column_stack([np.cos(bearing), np.sin(bearing)])
        self._position[agents] = distance[:, None] * direction
        self._cargo[agents] = self.rng.integers(_CRANES, size=len(agents))
        self.stats += [PlayerStat("Ferry/Starting Distance", each) for each in distance.tolist()]

    @override
    def observe(self) -> tuple[Array, ...]:
        return np.eye(_CRANES)[self._cargo], self._position

    @override
    def action_mask(self) -> Bools:
        allowed = super().action_mask()
        is_at_sea = np.linalg.norm(self._position, axis=1) > _MOORING_DISTANCE
        allowed[is_at_sea, 1:] = False
        return allowed

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        self._position += _TOP_SPEED * actions.continuous
        choice = actions.discrete[:, 0]
        has_unloaded = choice != _SAIL_ON
        unloading_reward = np.where(choice == 1 + self._cargo, 1.0, -0.5)
        reward = np.where(has_unloaded, unloading_reward, 0.0) - _STEP_COST
        return reward, has_unloaded
