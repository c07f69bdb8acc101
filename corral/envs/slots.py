"""A fixed number of one behaviour's agents, which decide at the same ticks."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from corral.envs.build import Build
from corral.envs.values import observations_at
from trainer_service.core.arrays import Array, Bools, Floats, Ints
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.protocol import Brain
from trainer_service.core.simulation import Actions, AgentSteps

_AgentKey = tuple[Brain, int]
_USE_PARALLEL = "Use corral.envs.make_parallel."


class Outcome(NamedTuple):
    """The result of one step of N slots.

    Attributes:
        reward: [N] Each agent's reward plus its group reward.
        final_observations: By slot, for the slots whose episode ended.
    """

    reward: Floats
    terminated: Bools
    truncated: Bools
    final_observations: dict[int, Any]

    @classmethod
    def empty(cls, slots: int) -> Self:
        return cls(
            reward=np.zeros(slots, np.float32),
            terminated=np.zeros(slots, bool),
            truncated=np.zeros(slots, bool),
            final_observations={},
        )


class AgentSlots:
    """Gives each agent a slot. A new id takes a free slot, of its own team if there is one."""

    def __init__(self, build: Build, behavior: str | None) -> None:
        """Take the agents of the build's first tick, or raise `CorralError` if they do not suit."""
        specs = {brain.behavior: each.spec for brain, each in build.tick.decisions.items()}
        listed = ", ".join(map(repr, specs))
        if behavior is None and len(specs) > 1:
            raise CorralError(
                f"The scene has the behaviors {listed}. {_USE_PARALLEL} Or choose one, with "
                "make_vec(..., behavior=NAME)."
            )
        if behavior is not None and behavior not in specs:
            raise CorralError(
                f"The scene begins with {listed}, and no {behavior!r}. {_USE_PARALLEL}"
            )
        self.spec = specs[behavior or next(iter(specs))]
        self._build = build
        self._is_alone = behavior is None
        self.count = sum(map(len, self._own(build.tick.decisions).values()))
        self.restart()

    def restart(self) -> None:
        """Give out the slots afresh, after a reset."""
        self._slot_of: dict[_AgentKey, int] = {}
        # Each free slot, with the agent that held it last.
        self._free: dict[int, _AgentKey | None] = dict.fromkeys(range(self.count))
        self.await_decisions()

    def step(self, actions: Actions, *, stops_at_ending: bool = False) -> Outcome:
        """Act, and play on until all slots decide, or under `stops_at_ending` until one ends."""
        by_brain = {
            brain: Actions(actions.continuous[slots], actions.discrete[slots])
            for brain, slots in self._slots.items()
        }
        self._build.step(by_brain)
        outcome = Outcome.empty(self.count)
        while True:
            for brain, entries in self._own(self._build.tick.endings).items():
                self._end_episodes(brain, entries, outcome)
            if stops_at_ending and self._free:
                return outcome
            if self._own(self._build.tick.decisions):
                break
            self._build.step({})
        has_ended = outcome.terminated | outcome.truncated
        self.await_decisions()
        rewards = self._gather([each.reward + each.group_reward for each in self._deciding])
        outcome.reward[~has_ended] = rewards[~has_ended]
        return outcome

    def await_decisions(self) -> None:
        while not self._own(self._build.tick.decisions):
            self._build.step({})
        decisions = self._own(self._build.tick.decisions)
        keys = {
            brain: [(brain, agent) for agent in entries.agent.tolist()]
            for brain, entries in decisions.items()
        }
        deciding = [key for listed in keys.values() for key in listed]
        new = [key for key in deciding if key not in self._slot_of]
        if len(deciding) != self.count or len(new) != len(self._free):
            raise CorralError(
                f"The scene began with {self.count} agent(s) of {self.spec.name!r}, and now "
                f"{len(deciding)} decide, {len(new)} of them new. Its agents come and go, or "
                f"decide at different times. {_USE_PARALLEL}"
            )
        self._assign_slots(new)
        self._deciding = list(decisions.values())
        self._slots: dict[Brain, Ints] = {
            brain: np.array([self._slot_of[key] for key in listed])
            for brain, listed in keys.items()
        }

    def observations(self) -> list[Array]:
        """Return each sensor's readings, [N, *shape]."""
        by_sensor = zip(*(each.observations for each in self._deciding), strict=True)
        return [self._gather(list(readings)) for readings in by_sensor]

    def action_mask(self) -> Array:
        """Return [N, C], with 1 where a choice is allowed."""
        return self._gather([each.action_mask for each in self._deciding]).astype(np.int8)

    def _assign_slots(self, new: list[_AgentKey]) -> None:
        """An agent that keeps its id gets its earlier slot back, before any other agent chooses."""
        earlier_slots = {holder: slot for slot, holder in self._free.items()}
        returning = [key for key in new if key in earlier_slots]
        newcomers = [key for key in new if key not in earlier_slots]
        for key in returning:
            self._take_slot(key, earlier_slots[key])
        for brain, agent in newcomers:
            self._take_slot((brain, agent), self._find_free_slot(brain))

    def _find_free_slot(self, brain: Brain) -> int:
        for slot, holder in self._free.items():
            if holder is not None and holder[0] == brain:
                return slot
        return next(iter(self._free))

    def _take_slot(self, key: _AgentKey, slot: int) -> None:
        self._slot_of[key] = slot
        del self._free[slot]

    def _gather(self, by_brain: list[Array]) -> Array:
        gathered = np.empty((self.count, *by_brain[0].shape[1:]), by_brain[0].dtype)
        for slots, rows in zip(self._slots.values(), by_brain, strict=True):
            gathered[slots] = rows
        return gathered

    def _end_episodes(self, brain: Brain, entries: AgentSteps, outcome: Outcome) -> None:
        keys = [(brain, agent) for agent in entries.agent.tolist()]
        rows = []
        slots = []
        for row, key in enumerate(keys):
            slot = self._slot_of.pop(key, None)
            if slot is not None:
                rows.append(row)
                slots.append(slot)
                self._free[slot] = key
        is_terminated = entries.kind[rows] == RowKind.TERMINATED
        outcome.reward[slots] = entries.reward[rows] + entries.group_reward[rows]
        outcome.terminated[slots] = is_terminated
        outcome.truncated[slots] = ~is_terminated
        outcome.final_observations.update(zip(slots, observations_at(entries, rows), strict=True))

    def _own(self, by_brain: Mapping[Brain, AgentSteps]) -> dict[Brain, AgentSteps]:
        own = {brain: each for brain, each in by_brain.items() if brain.behavior == self.spec.name}
        if self._is_alone and len(own) < len(by_brain):
            other = next(brain.behavior for brain in by_brain if brain not in own)
            raise CorralError(f"The behavior {other!r} has appeared too. {_USE_PARALLEL}")
        return own
