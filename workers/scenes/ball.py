"""Keep a rolling ball on a round plate by tilting it, as in ML-Agents' 3DBall."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_STEP_S = 0.08
_RADIUS_M = 1.0
_TURN_RATE_RAD_S = 1.2
_MAX_TILT_RAD = 0.35
_ROLLING = 5 / 7  # A solid ball puts the rest of gravity's pull into its spin.


class Ball(Scene):
    """Each step on the plate earns 0.2 and a fall costs 1, so the best return is 100.

    The environment parameter `gravity` is in m/s².
    """

    spec = BehaviorSpec(
        "Ball", (ObservationSpec("tilt, position and velocity", (6,)),), ActionSpec(2)
    )
    agents_per_area = 24
    max_episode_steps = 500
    target = 95.0

    @override
    def allocate(self) -> None:
        self._tilt = np.zeros((self.agents, 2))
        self._position = np.zeros((self.agents, 2))
        self._velocity = np.zeros((self.agents, 2))
        self._gravity = np.zeros((self.agents, 1))

    @override
    def restart(self, agents: Ints) -> None:
        shape = (len(agents), 2)
        self._tilt[agents] = self.rng.uniform(-0.1, 0.1, shape)
        self._position[agents] = self.rng.uniform(-0.35, 0.35, shape)
        self._velocity[agents] = self.rng.uniform(-0.2, 0.2, shape)
        self._gravity[agents, 0] = self.parameters.sample("gravity", 9.81, len(agents))

    @override
    def observe(self) -> tuple[Array, ...]:
        return (np.hstack([self._tilt, self._position, self._velocity]),)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        turned = self._tilt + _TURN_RATE_RAD_S * _STEP_S * actions.continuous
        self._tilt = turned.clip(-_MAX_TILT_RAD, _MAX_TILT_RAD)
        self._velocity += _ROLLING * self._gravity * np.sin(self._tilt) * _STEP_S
        self._position += self._velocity * _STEP_S
        has_fallen = np.linalg.norm(self._position, axis=1) > _RADIUS_M
        return np.where(has_fallen, -1.0, 0.2), has_fallen
