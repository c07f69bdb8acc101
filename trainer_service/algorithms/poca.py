"""MA-POCA's critic (arXiv 2111.05992), which attends to all members of an agent's group.

MA-POCA is `PPO` with this critic and a `GroupBuffer`. G is the number of members of a group.
"""

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms.actor_critic import Critic, CriticInputs, ValueEstimates, ValueHeads
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.policy.attention import SelfAttention, projection
from trainer_service.policy.layers import OneHot, linear
from trainer_service.policy.memory import make_memory
from trainer_service.policy.policy import Policy
from trainer_service.policy.sensor_encoders import SensorEncoders

_BASELINE_WEIGHT = 0.5


class GroupCritic(Critic):
    """One network that gives two estimates of the group's return: a value and a baseline.

    The value sees every member's observation. The counterfactual baseline also sees the action of
    every member but the agent, so the return minus the baseline is what the agent's own action
    added. An agent that leaves early is bootstrapped from the value of the remaining members.

    Attributes:
        senses: The sensor encoders.
        observer: Embeds a member's observation.
        actor: Embeds a member's observation and action.
        most_members: The largest group size seen so far.
    """

    most_members: Tensor

    def __init__(self, policy: Policy, settings: BehaviorSettings, shop: Workshop) -> None:
        super().__init__()
        network = settings.network_settings
        actions = shop.spec.actions
        width = network.hidden_units
        self._normalize = policy.normalizer.forward
        self.senses = SensorEncoders(shop.spec, network)
        self.one_hot = OneHot(actions)
        encoded_size = self.senses.encoded_size
        self.observer = projection(encoded_size, width)
        self.actor = projection(encoded_size + actions.continuous_size + actions.choices, width)
        self.attention = SelfAttention(width)
        self.layers = nn.ModuleList(
            linear(width, width, gain=1.0) for _ in range(max(1, network.num_layers))
        )
        self.memory = make_memory(width, network.memory_size)
        self.heads = ValueHeads(settings.reward_signals.enabled, self.memory.width + 1)
        self.register_buffer("most_members", torch.ones(()))
        # The value and the baseline share the LSTM, but each has its own state.
        self._episode_memories = [CriticMemory(network.memory_size, shop.device) for _ in range(2)]

    @override
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        assert steps.rows.group_is_over is not None
        self.most_members.clamp_(min=steps.group_size)
        both = packed.encode(lambda rows: self._encode(steps, rows))
        estimates = []
        memories = []
        for encoded, episode_memory in zip(both.unbind(1), self._episode_memories, strict=True):
            features, memory = episode_memory.unroll(self.memory, encoded, packed)
            memories.append(memory)
            estimates.append(self._apply_heads(features, steps.members_at(packed.rows)))
        values, baselines = estimates
        return ValueEstimates(
            values=values[packed.decision],
            next_values=values[packed.outcome],
            is_terminal=steps.rows.group_is_over[steps.outcome],
            memories=tuple(memories),
            baselines=baselines[packed.decision],
        )

    @override
    def loss(self, inputs: CriticInputs, returns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        steps = inputs.steps
        losses = []
        both = self._encode(steps, steps.decision)
        for encoded, memory in zip(both.unbind(1), inputs.memories, strict=True):
            features = self.memory.unroll(encoded, memory, inputs.sequences)
            estimates = self._apply_heads(features, steps.members_at(steps.decision))
            losses.append(nn.functional.mse_loss(estimates, returns))
        value_loss, baseline_loss = losses
        return value_loss + _BASELINE_WEIGHT * baseline_loss, {
            "Losses/Value Loss": value_loss.detach(),
            "Losses/Baseline Loss": baseline_loss.detach(),
        }

    def _encode(self, steps: Batch, rows: Tensor) -> Tensor:
        """Encode each row's group, once for the value and once for the baseline, [B, 2, H]."""
        members = steps.members_at(rows)  # [B, G]
        group = steps.at_rows(members.clamp(min=0).flatten())
        encoded = torch.cat(self.senses.encode(self._normalize(group.observations)), dim=1)
        actions = group.actions
        with_actions = torch.cat(
            [encoded, actions["continuous"], self.one_hot(actions["discrete"])], dim=1
        )
        observers = self.observer(encoded)
        actors = self.actor(with_actions)
        observers = nn.functional.silu(observers).unflatten(0, members.shape)  # [B, G, H]
        actors = nn.functional.silu(actors).unflatten(0, members.shape)
        is_self = (members == rows[:, None])[:, :, None]
        entities = torch.cat([observers, torch.where(is_self, observers, actors)])  # [2B, G, H]
        features = self.attention.pool(entities, (members < 0).to(entities.dtype).repeat(2, 1))
        for layer in self.layers:
            features = nn.functional.silu(layer(features))
        return torch.stack(features.chunk(2), dim=1)

    def _apply_heads(self, features: Tensor, members: Tensor) -> Tensor:
        """Append the group's size, which mean pooling has lost, and estimate returns, [B, S]."""
        count = (members >= 0).sum(dim=1, keepdim=True)
        estimates: Tensor = self.heads(torch.cat([features, 2 * count / self.most_members - 1], 1))
        return estimates
