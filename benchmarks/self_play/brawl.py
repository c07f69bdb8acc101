"""A fighting game in real time, in which both fighters move at once."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_WAIT, _STRIKE, _GUARD, _THROW = range(4)
_REACH = np.array([0.0, 0.3, 0.0, 0.18])  # by move
_RECOVERY = np.array([0, 2, 0, 3])  # steps without a move, after one that has not hit
_SPEED = 0.06
_MIN_GAP = 0.1
_KNOCKBACK = 0.2
_HEALTH = 3
_ROUND_STEPS = 80


class Brawl(Scene):
    """A strike beats a throw, a guard beats a strike, and a throw beats a guard.

    A fighter wins by three hits, by pushing the other off the stage, or with more health when the
    round is over. At equal health the one nearer the centre wins, so that stalling does not pay.
    Each fighter's positions run from its own edge, at -1, to the other's.
    """

    spec = BehaviorSpec("Fighter", (ObservationSpec("fight", (8,)),), ActionSpec(0, (3, 4)))
    agents_per_area = 16
    teams = 2
    max_episode_steps = _ROUND_STEPS

    @override
    def allocate(self) -> None:
        self._rival = np.arange(self.agents) ^ 1
        self._position = np.zeros(self.agents)
        self._health = np.zeros(self.agents, int)
        self._recovery = np.zeros(self.agents, int)
        self._steps = np.zeros(self.agents, int)

    @override
    def restart(self, agents: Ints) -> None:
        self._position[agents] = self.rng.uniform(-0.5, -0.2, len(agents))
        self._health[agents] = _HEALTH
        self._recovery[agents] = 0
        self._steps[agents] = 0

    @override
    def observe(self) -> tuple[Array, ...]:
        own = np.stack([self._position, self._health, self._recovery], axis=1)
        return (np.column_stack([own, own[self._rival], self._gap, self._steps / _ROUND_STEPS]),)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        rival = self._rival
        is_free = self._recovery == 0
        move = actions.discrete[:, 1] * is_free
        self._position += _SPEED * (actions.discrete[:, 0] - 1) * (is_free & (move == _WAIT))
        self._position -= np.maximum(0, _MIN_GAP - self._gap) / 2
        is_countered = ((move == _STRIKE) & (move[rival] == _GUARD)) | (
            (move == _THROW) & (move[rival] == _STRIKE)
        )
        hits = (self._gap <= _REACH[move]) & ~is_countered
        self._health -= hits[rival]
        self._position -= _KNOCKBACK * hits[rival]
        self._recovery = np.maximum(self._recovery - 1, _RECOVERY[move] * ~hits)
        self._steps += 1
        health = self._health * (self._position > -1)
        is_over = (np.minimum(health, health[rival]) == 0) | (self._steps == _ROUND_STEPS)
        points = health + self._position / 10
        return np.sign(points - points[rival]) * is_over.astype(float), is_over

    @property
    def _gap(self) -> Array:
        gap: Array = -(self._position + self._position[self._rival])
        return gap
