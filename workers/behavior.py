"""One behaviour inside a worker: its policy, its recorder and its window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trainer_service.config.behavior import NetworkSettings
from trainer_service.core.arrays import Array
from trainer_service.core.conversation import Assignment, Delivery, Weights
from trainer_service.core.errors import CorralError
from trainer_service.core.simulation import Actions, Brain, Entries
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.policy import Policy
from workers.player import Player
from workers.recorder import Recorder
from workers.window import Window

_MAX_FRAGMENT_BYTES = 8 << 20


class Request(NamedTuple):
    """The agents of one brain of one player that wait for actions."""

    player: Player
    brain: Brain
    entries: Entries


class Behavior:
    """Acts for a behaviour's agents, of whichever player and team, and records what they do."""

    def __init__(self, spec: BehaviorSpec, players: int) -> None:
        """Start without a policy, which only the learner can give.

        Args:
            spec: As the first player described it.
            players: How many the worker hosts.
        """
        self.spec = spec
        self.recorder, self.window = Recorder(spec), Window(players)
        self.is_training = False
        self._policy: Policy | None = None
        self._version: int | None = None

    @property
    def can_act(self) -> bool:
        """Whether its first weights have come."""
        return self._version is not None

    @property
    def is_worth_sending(self) -> bool:
        """Whether the recorder holds a whole fragment."""
        has_steps = self.is_training and self.recorder.decisions >= self.window.fragment_steps
        return has_steps or self.recorder.nbytes >= _MAX_FRAGMENT_BYTES

    def assign(self, assignment: Assignment) -> None:
        """Do as the learner says.

        Args:
            assignment: The first one also gives the network's shape.
        """
        self.is_training = assignment.training
        self.window.granted_steps = assignment.window_steps
        if self._policy is None:
            settings = NetworkSettings.model_validate_json(assignment.network_json)
            self._policy = Policy(self.spec, settings)

    def load(self, weights: Weights) -> None:
        """Act with new weights from now on.

        Args:
            weights: They never come before the first assignment.
        """
        assert self._policy is not None
        self._policy.load_weights(weights.safetensors)
        self._version = weights.version

    def check(self, entries: Entries) -> None:
        """Refuse what would spoil the policy.

        Args:
            entries: From any player.

        Raises:
            CorralError: They are of another shape, or hold NaN or infinity.
        """
        name = self.spec.name
        if entries.spec is not self.spec and entries.spec != self.spec:
            raise CorralError(
                f"The agents of {name!r} differ: some have {self.spec.describe()}, "
                f"and others {entries.spec.describe()}."
            )
        if not np.isfinite(entries.reward + entries.group_reward).all():
            raise CorralError(f"An agent of {name!r} got a reward of NaN or infinity.")
        for sensor, readings in zip(self.spec.observations, entries.observations, strict=True):
            if not np.isfinite(readings).all():
                index = np.argwhere(~np.isfinite(readings))[0, 1]
                raise CorralError(
                    f"An agent of {name!r} observed NaN or infinity, "
                    f"at index {index} of the sensor {sensor.name!r}."
                )

    def act(self, requests: Sequence[Request]) -> list[Actions]:
        """Choose and record actions, in one batch.

        Args:
            requests: From all the players that are ready.

        Returns:
            The actions for each request.
        """
        assert self._policy is not None
        assert self._version is not None
        by_sensor = zip(*(request.entries.observations for request in requests), strict=True)
        observations = [torch.from_numpy(np.concatenate(readings)) for readings in by_sensor]
        masks = np.concatenate([r.entries.action_mask for r in requests], dtype=np.float32)
        with torch.inference_mode():
            choice = self._policy.act(observations, torch.from_numpy(masks))
        chosen = {kind: raw.numpy() for kind, raw in choice.raw.items()}
        chosen["log_probs"] = choice.log_probs.numpy()
        applied: dict[str, Array] = dict.fromkeys(Actions._fields, np.empty((len(masks), 0)))
        applied |= {kind: actions.numpy() for kind, actions in choice.for_unity.items()}

        actions, end = [], 0
        for player, brain, entries in requests:
            rows = slice(end, end := end + len(entries))
            own = {name: column[rows] for name, column in chosen.items()}
            self.recorder.add_decisions(
                player, brain.team, entries, {**own, "policy_version": self._version}
            )
            self.window.note_message(len(entries))
            actions.append(Actions(applied["continuous"][rows], applied["discrete"][rows]))
        return actions

    def delivery(self) -> Delivery | None:
        """Hand over what has been recorded, if anything, and count it as in flight."""
        delivery = self.recorder.drain(with_rows=self.is_training)
        if delivery is not None and delivery.fragment is not None:
            self.window.note_sent(delivery.decisions)
        return delivery
