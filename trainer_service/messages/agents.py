"""Decoding of Unity's `AgentInfo` messages, from a player or from a `.demo` file."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import AgentSteps
from trainer_service.core.specs import ActionSpec, BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.sensors import SensorReader

# A structured dtype and `attrgetter` keep the hot loop over every message's agents out of Python.
_SCALAR_TYPES = {
    "id": "<i4",
    "reward": "<f4",
    "group_id": "<i4",
    "group_reward": "<f4",
    "done": "?",
    "max_step_reached": "?",
}
_SCALAR_DTYPE = np.dtype(list(_SCALAR_TYPES.items()), align=True)
_get_scalars = attrgetter(*_SCALAR_TYPES)


def action_spec(brain: pb.Brain) -> ActionSpec:
    """Read a behaviour's action space, from the current fields or the deprecated ones."""
    spec = brain.action_spec
    if spec.continuous_size or spec.branch_count:
        return ActionSpec(spec.continuous_size, tuple(spec.branch_sizes))
    if brain.legacy_is_continuous:
        return ActionSpec(continuous_size=sum(brain.legacy_action_sizes[:1]))
    return ActionSpec(branch_sizes=tuple(brain.legacy_action_sizes))


class AgentReader:
    """Decodes one behaviour's `AgentInfo` messages into columns."""

    def __init__(
        self, behavior: str, actions: ActionSpec, first: pb.AgentInfo, package: UnityPackage
    ) -> None:
        """Infer the sensors from the agent `first`, since Unity describes them nowhere else."""
        self._sensors = [SensorReader(reading, package) for reading in first.observations]
        sensors = tuple(each.spec for each in self._sensors)
        self.spec = BehaviorSpec(behavior, sensors, actions, package)
        self.row_bytes = actions.choices + sum(each.nbytes for each in self.spec.observations)

    def read(self, infos: Sequence[pb.AgentInfo]) -> AgentSteps:
        """Decode one or more agents.

        Raises:
            CorralError: An agent's sensors differ from the first agent's.
        """
        scalars = np.fromiter(map(_get_scalars, infos), _SCALAR_DTYPE, len(infos))
        kind = np.zeros(len(infos), np.uint8)  # RowKind.DECISION
        done = scalars["done"]
        if done.any():
            is_truncated = scalars["max_step_reached"][done]
            kind[done] = np.where(is_truncated, RowKind.TRUNCATED, RowKind.TERMINATED)
        return AgentSteps(
            self.spec,
            agent=scalars["id"],
            kind=kind,
            observations=self._observations(infos),
            action_mask=self._action_mask(infos),
            reward=scalars["reward"],
            group_reward=scalars["group_reward"],
            group=scalars["group_id"],
        )

    def _observations(self, infos: Sequence[pb.AgentInfo]) -> tuple[Array, ...]:
        # Slicing a repeated field is much faster than iterating over it.
        by_agent = [info.observations[:] for info in infos]
        if wrong_counts := set(map(len, by_agent)) - {len(self._sensors)}:
            raise CorralError(
                f"One agent has {len(self._sensors)} sensor(s), another {min(wrong_counts)}. "
                f"All agents of {self.spec.name!r} must have the same sensors."
            )
        try:
            return tuple(map(SensorReader.read, self._sensors, zip(*by_agent, strict=True)))
        except CorralError as error:
            raise CorralError(f"Cannot read the agents of {self.spec.name!r}. {error}") from None

    def _action_mask(self, infos: Sequence[pb.AgentInfo]) -> Bools:
        """Turn Unity's "forbidden" into "allowed". A mask of the wrong length forbids nothing."""
        size = self.spec.actions.choices
        if size == 0:
            return np.empty((len(infos), 0), bool)
        masks = (info.forbidden_actions for info in infos)
        forbidden = b"".join(mask if len(mask) == size else bytes(size) for mask in masks)
        allowed: Bools = np.frombuffer(forbidden, np.uint8) == 0
        return allowed.reshape(len(infos), size)
