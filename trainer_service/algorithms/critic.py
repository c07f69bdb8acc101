"""What PPO asks of a critic, and the one that looks at each agent alone."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.buffers.minibatch_sampler import MinibatchIndices
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.compute.capture.step import Tensors
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.body import Trunk
from trainer_service.policy.layers import xavier_linear
from trainer_service.policy.policy import Policy


class ValueHeads(nn.ModuleDict):
    """A linear head for each reward signal, under the signal's name."""

    def __init__(self, signals: Iterable[str], width: int, outputs: int = 1) -> None:
        """Build them.

        Args:
            signals: Their names, in the order of the estimates.
            width: Of the features.
            outputs: Of each head.
        """
        super().__init__({name: xavier_linear(width, outputs) for name in signals})

    def forward(self, features: Tensor) -> Tensor:
        """Join their estimates, [B, S * outputs].

        Args:
            features: [B, width].
        """
        return torch.cat([head(features) for head in self.values()], dim=1)


class ValueEstimates(NamedTuple):
    """What a critic makes of an update's steps before the update changes it.

    Attributes:
        values: [N, S] Of each step's observation.
        next_values: [N, S] Of its outcome.
        is_final: [N] Whether no more reward can come after it.
        tables: What `Critic.loss` will need.
        baselines: [N, S] What a return must beat, if that is not the value.
    """

    values: Tensor
    next_values: Tensor
    is_final: Tensor
    tables: Tensors
    baselines: Tensor | None = None


class CriticInputs(NamedTuple):
    """A minibatch, with what the policy has already made of it."""

    tables: Tensors
    hand: MinibatchIndices
    steps: Batch
    inputs: tuple[Tensor, ...]  # normalised observations
    policy_features: Tensor
    returns: Tensor  # [B, S]

    def memory(self, table: str) -> Tensor:
        """Return the memory before each sequence, [Q, M].

        Args:
            table: The name of one that holds it for every step.
        """
        return self.tables[table].index_select(0, self.hand.first_steps)


class Critic(nn.Module, ABC):
    """Estimates the discounted return of each reward signal.

    Attributes:
        members: How many agents it looks at for each step. A captured step is good for one number.
    """

    members = 1

    def amend(self, steps: Batch, trajectories: Trajectories) -> Batch:
        """Add to an update's table, before anything reads it.

        Args:
            steps: As they were uploaded.
            trajectories: The same steps on the host.
        """
        return steps

    @abstractmethod
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        """Go through each episode's rows in order.

        Args:
            steps: All of an update's.
            packed: Their order.
            policy_features: For the rows of the timelines.
        """

    @abstractmethod
    def loss(self, exercise: CriticInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return its error, and scalars by TensorBoard tag.

        Args:
            exercise: What to learn from.
        """


class AgentCritic(Critic):
    """Has a trunk like the policy's, or under `shared_critic` reads that one."""

    def __init__(self, policy: Policy, settings: BehaviorSettings, shop: Workshop) -> None:
        """Build it with fresh weights.

        Args:
            policy: Whose normaliser it uses.
            settings: The behaviour's.
            shop: What it is built with.
        """
        super().__init__()
        network, self._normalize = settings.network_settings, policy.normalizer.forward
        is_shared = getattr(settings.hyperparameters, "shared_critic", False)
        self.trunk = None if is_shared else Trunk(shop.spec, network)
        self.heads = ValueHeads(settings.reward_signals.enabled, policy.trunk.width)
        self._carried = CriticMemory(network.memory_size, shop.device)

    @override
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        features, tables = policy_features, {}
        if trunk := self.trunk:
            encoded = packed.encode(
                lambda rows: trunk.body(self._normalize(steps.observations_at(rows)))
            )
            features, tables["value_memory"] = self._carried.replay(trunk.memory, encoded, packed)
        values = self.heads(features)
        return ValueEstimates(
            values[packed.decision], values[packed.outcome], steps.terminated, tables
        )

    @override
    def loss(self, exercise: CriticInputs) -> tuple[Tensor, dict[str, Tensor]]:
        features = exercise.policy_features
        if self.trunk:
            memory = exercise.memory("value_memory")
            features = self.trunk.unroll(exercise.inputs, memory, exercise.hand.sequences)
        error = nn.functional.mse_loss(self.heads(features), exercise.returns)
        return error, {"Losses/Value Loss": error.detach()}
