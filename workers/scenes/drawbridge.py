"""One of three agents must stay behind so that the others escape: a test of posthumous credit."""

import numpy as np
from typing_extensions import override

from trainer_service.core.arrays import Array, Bools, Ints
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from workers.scenes.scene import Scene

_SIZE = 3
_PULL = 1  # Choice 0 is to wait.
_WALK = 2
_BRIDGE_STEPS = 2
_PULL_COST = 0.1


class Drawbridge(Scene):
    """An agent that pulls the lever loses 0.1 and leaves. Only the key holder lowers the bridge.

    Once the bridge is down and all remaining members have crossed, the group earns 0.5 for each of
    them. By then the key holder's episode has ended, so it never sees that reward.
    """

    spec = BehaviorSpec(
        "Drawbridge", (ObservationSpec("key, bridge and way", (3,)),), ActionSpec(0, (3,))
    )
    agents_per_area = 8 * _SIZE
    group_size = _SIZE
    max_episode_steps = 8
    target = 0.9

    @override
    def allocate(self) -> None:
        self._has_key = np.zeros(self.agents, bool)
        self._is_down = np.zeros(self.agents, bool)
        self._walked = np.zeros(self.agents, int)

    @override
    def restart(self, agents: Ints) -> None:
        holders = self.rng.integers(_SIZE, size=len(agents) // _SIZE)
        self._has_key[agents] = agents % _SIZE == holders.repeat(_SIZE)
        self._is_down[agents] = False
        self._walked[agents] = 0

    @override
    def observe(self) -> tuple[Array, ...]:
        return (np.column_stack([self._has_key, self._is_down, self._walked / _BRIDGE_STEPS]),)

    @override
    def advance(self, actions: Actions) -> tuple[Array, Bools]:
        choice = actions.discrete[:, 0]
        pulls = choice == _PULL
        self._walked += self._is_down & (choice == _WALK) & (self._walked < _BRIDGE_STEPS)
        self._is_down |= _in_group(pulls & self._has_key) > 0
        remains = self.is_present & ~pulls
        are_out = _in_group(remains & (self._walked < _BRIDGE_STEPS)) == 0
        self.group_reward = are_out * _in_group(remains) / (_SIZE - 1)
        return -_PULL_COST * pulls, pulls | are_out


def _in_group(flags: Bools) -> Ints:
    """For each agent, count the members of its group whose flag is true."""
    counts: Ints = flags.reshape(-1, _SIZE).sum(axis=1).repeat(_SIZE)
    return counts
