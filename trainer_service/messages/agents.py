"""What Unity says of its agents, on the wire and in recordings alike."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from trainer_service.core.arrays import Array, Bools
from trainer_service.core.errors import CorralError
from trainer_service.core.fragment import RowKind
from trainer_service.core.simulation import Entries
from trainer_service.core.specs import ActionSpec, BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.messages.generated import exchange_pb2 as pb
from trainer_service.messages.sensors import SensorReader

# These read every agent of every message, so they keep the loop over agents out of Python.
_SCALAR_TYPES = {
    "id": "<i4",
    "reward": "<f4",
    "group_id": "<i4",
    "group_reward": "<f4",
    "done": "?",
    "max_step_reached": "?",
}
_SCALARS, _scalars = np.dtype(list(_SCALAR_TYPES.items()), align=True), attrgetter(*_SCALAR_TYPES)


def action_spec(brain: pb.Brain) -> ActionSpec:
    """Read a behaviour's actions.

    Args:
        brain: From a player of any version.
    """
    spec = brain.action_spec
    if spec.continuous_size or spec.branch_count:
        return ActionSpec(spec.continuous_size, tuple(spec.branch_sizes))
    if brain.legacy_is_continuous:
        return ActionSpec(continuous_size=sum(brain.legacy_action_sizes[:1]))
    return ActionSpec(branch_sizes=tuple(brain.legacy_action_sizes))


class AgentReader:
    """Turns one behaviour's agents into columns."""

    def __init__(
        self, behavior: str, actions: ActionSpec, first: pb.AgentInfo, package: UnityPackage
    ) -> None:
        """Learn the sensors from one agent, since Unity describes them nowhere else.

        Args:
            behavior: Its name.
            actions: Its actions.
            first: Any of its agents.
            package: The player's.
        """
        self._sensors = [SensorReader(reading, package) for reading in first.observations]
        sensors = tuple(each.spec for each in self._sensors)
        self.spec = BehaviorSpec(behavior, sensors, actions, package)
        self.row_bytes = actions.choices + sum(each.nbytes for each in self.spec.observations)

    def read(self, infos: Sequence[pb.AgentInfo]) -> Entries:
        """Decode agents.

        Args:
            infos: At least one.

        Raises:
            CorralError: Their sensors differ from the first agent's.
        """
        scalars = np.fromiter(map(_scalars, infos), _SCALARS, len(infos))
        kind = np.zeros(len(infos), np.uint8)  # RowKind.DECISION
        if (done := scalars["done"]).any():
            is_truncated = scalars["max_step_reached"][done]
            kind[done] = np.where(is_truncated, RowKind.TRUNCATED, RowKind.TERMINATED)
        return Entries(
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
        if odd := set(map(len, by_agent)) - {len(self._sensors)}:
            raise CorralError(
                f"One agent has {len(self._sensors)} sensor(s), another {min(odd)}. "
                f"All agents of {self.spec.name!r} must have the same sensors."
            )
        try:
            return tuple(map(SensorReader.read, self._sensors, zip(*by_agent, strict=True)))
        except CorralError as error:
            raise CorralError(f"Cannot read the agents of {self.spec.name!r}. {error}") from None

    def _action_mask(self, infos: Sequence[pb.AgentInfo]) -> Bools:
        """Turn Unity's "forbidden" into "allowed". A mask of the wrong length forbids nothing."""
        if (size := self.spec.actions.choices) == 0:
            return np.empty((len(infos), 0), bool)
        masks = (info.forbidden_actions for info in infos)
        forbidden = b"".join(mask if len(mask) == size else bytes(size) for mask in masks)
        allowed: Bools = np.frombuffer(forbidden, np.uint8) == 0
        return allowed.reshape(len(infos), size)
