"""MA-POCA's critic (arXiv 2111.05992), which attends to all the members of an agent's group."""

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms.critic import Critic, CriticInputs, ValueEstimates, ValueHeads
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch, upload
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.attention import SelfAttention, projection
from trainer_service.policy.layers import OneHot, linear
from trainer_service.policy.memory import make_memory
from trainer_service.policy.policy import Policy
from trainer_service.policy.sensor_encoders import SensorEncoders

_BASELINE_WEIGHT = 0.5
_MEMORY_TABLES = "value_memory", "baseline_memory"


class GroupCritic(Critic):
    """One network gives two estimates of the group's return.

    The value knows what every member observes. The baseline also knows what every member but the
    agent does, so a return exceeds it by what the agent's own action has added. An agent that
    leaves early is credited with the value of those who remain.
    """

    most_members: Tensor

    def __init__(self, policy: Policy, settings: BehaviorSettings, shop: Workshop) -> None:
        """Build it with fresh weights.

        Args:
            policy: Whose normaliser it uses.
            settings: The behaviour's.
            shop: What it is built with.
        """
        super().__init__()
        network, actions = settings.network_settings, shop.spec.actions
        width, self._normalize = network.hidden_units, policy.normalizer.forward
        self.senses, self.one_hot = SensorEncoders(shop.spec, network), OneHot(actions)
        seen = self.senses.encoded_size
        self.observer = projection(seen, width)
        self.actor = projection(seen + actions.continuous_size + actions.choices, width)
        self.attention = SelfAttention(width)
        self.layers = nn.ModuleList(
            linear(width, width, gain=1.0) for _ in range(max(1, network.num_layers))
        )
        self.memory = make_memory(width, network.memory_size)
        self.heads = ValueHeads(settings.reward_signals.enabled, self.memory.width + 1)
        self.register_buffer("most_members", torch.ones(()))
        self._carried = [CriticMemory(network.memory_size, shop.device) for _ in _MEMORY_TABLES]

    @override
    def amend(self, steps: Batch, trajectories: Trajectories) -> Batch:
        assert trajectories.groups is not None
        members, mates_reward, is_over = (
            upload(column, steps.decision.device) for column in trajectories.groups
        )
        self.members = members.shape[1]
        self.most_members.clamp_(min=self.members)
        shared = steps.columns["group_reward"] + mates_reward
        return steps.with_columns(members=members, group_is_over=is_over, group_reward=shared)

    @override
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        both = packed.encode(lambda rows: self._encode(steps, rows))
        estimates, tables = [], {}
        for encoded, carried, name in zip(
            both.unbind(1), self._carried, _MEMORY_TABLES, strict=True
        ):
            features, tables[name] = carried.replay(self.memory, encoded, packed)
            estimates.append(self._estimate(features, steps, packed.rows))
        (values, baselines), decision = estimates, packed.decision
        is_final = steps.columns["group_is_over"][steps.outcome]
        return ValueEstimates(
            values[decision], values[packed.outcome], is_final, tables, baselines[decision]
        )

    @override
    def loss(self, exercise: CriticInputs) -> tuple[Tensor, dict[str, Tensor]]:
        steps, errors = exercise.steps, []
        both = self._encode(steps, steps.decision)
        for encoded, name in zip(both.unbind(1), _MEMORY_TABLES, strict=True):
            features = self.memory.unroll(encoded, exercise.memory(name), exercise.hand.sequences)
            estimates = self._estimate(features, steps, steps.decision)
            errors.append(nn.functional.mse_loss(estimates, exercise.returns))
        value_loss, baseline_loss = errors
        return value_loss + _BASELINE_WEIGHT * baseline_loss, {
            "Losses/Value Loss": value_loss.detach(),
            "Losses/Baseline Loss": baseline_loss.detach(),
        }

    def _encode(self, steps: Batch, rows: Tensor) -> Tensor:
        """Sum up each row's group for the value and for the baseline, [B, 2, H]."""
        members = steps.columns["members"].index_select(0, rows)  # [B, G]
        everyone = steps.at_rows(members.clamp(min=0).flatten())
        seen = torch.cat(self.senses.encode(self._normalize(everyone.observations)), dim=1)
        done = everyone.actions
        acting = torch.cat([seen, done["continuous"], self.one_hot(done["discrete"])], dim=1)
        observers, actors = (
            nn.functional.silu(embedded).unflatten(0, members.shape)
            for embedded in (self.observer(seen), self.actor(acting))
        )
        is_self = (members == rows[:, None])[:, :, None]
        views = torch.cat([observers, torch.where(is_self, observers, actors)])  # [2B, G, H]
        features = self.attention.pool(views, (members < 0).to(views.dtype).repeat(2, 1))
        for layer in self.layers:
            features = nn.functional.silu(layer(features))
        return torch.stack(features.chunk(2), dim=1)

    def _estimate(self, features: Tensor, steps: Batch, rows: Tensor) -> Tensor:
        """Add the number of members, which a mean over them has lost, and apply the heads."""
        count = (steps.columns["members"].index_select(0, rows) >= 0).sum(dim=1, keepdim=True)
        estimates: Tensor = self.heads(torch.cat([features, 2 * count / self.most_members - 1], 1))
        return estimates
