"""Pick the ripe one of two apples, which only a camera shows."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_SIDE = 24  # pixels
_APPLE = 5  # pixels
_HALF = _SIDE // 2
_RIPE = (230, 40, 30)
_UNRIPE = (60, 200, 40)
_BRIGHTEST_LEAF = 60


class Orchard(Scene):
    """The apples hang in two of the picture's four quarters, and the agent reaches for one quarter.

    The red apple earns 1, and anything else costs a third of that.
    """

    spec = BehaviorSpec(
        "Orchard",
        (ObservationSpec("camera", (3, _SIDE, _SIDE), is_8_bit=True),),
        ActionSpec(0, (4,)),
    )
    agents_per_area = 16
    max_episode_steps = 1
    target = 0.9

    @override
    def allocate(self) -> None:
        self._ripe_quarter = np.zeros(self.agents, int)
        self._pictures = np.zeros((self.agents, _SIDE, _SIDE, 3), np.uint8)

    @override
    def restart(self, agents: Ints) -> None:
        count = len(agents)
        self._pictures[agents] = self.rng.integers(_BRIGHTEST_LEAF, size=(count, _SIDE, _SIDE, 3))
        ripe = self.rng.integers(4, size=count)
        self._ripe_quarter[agents] = ripe
        self._paint(agents, ripe, _RIPE)
        unripe = (ripe + self.rng.integers(1, 4, count)) % 4
        self._paint(agents, unripe, _UNRIPE)

    @override
    def observe(self) -> tuple[Array, ...]:
        return (self._pictures.transpose(0, 3, 1, 2),)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        is_ripe = actions.discrete[:, 0] == self._ripe_quarter
        return np.where(is_ripe, 1.0, -1 / 3), np.ones(self.agents, bool)

    def _paint(self, agents: Ints, quarters: Ints, colour: tuple[int, int, int]) -> None:
        corners = _HALF * np.array(divmod(quarters, 2))  # [2, agents]
        corners += self.rng.integers(_HALF - _APPLE + 1, size=corners.shape)
        rows, columns = corners[:, :, None] + np.arange(_APPLE)
        self._pictures[agents[:, None, None], rows[:, :, None], columns[:, None, :]] = colour
