"""Soft actor-critic (arXiv 1801.01290), with learned entropy coefficients (arXiv 1812.05905).

Axes: N steps sampled from the replay buffer for the update, B in a minibatch, Q sequences in a
minibatch, K continuous actions, C discrete choices, S reward signals, P entropy terms.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms.advantages import discounted_sums
from trainer_service.algorithms.optimizer import (
    Optimizer,
    PreparedUpdate,
    prefixed,
    rows_per_pass,
    scheduled_learning_rate,
)
from trainer_service.algorithms.return_scale import RewardScale
from trainer_service.algorithms.sac_critics import SoftCritics, Temperature
from trainer_service.algorithms.smoothness import SMOOTHNESS_LOSS, action_changes
from trainer_service.algorithms.statistics import explained_variance
from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.compute.adam import Adam, flatten_parameters
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import SACSettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Bools
from trainer_service.core.stats.update_stats import ENTROPY, EXPLAINED_VARIANCE, GRADIENT_NORM
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.distributions import MaskedCategorical
from trainer_service.policy.layers import OneHot
from trainer_service.policy.memory import Sequences
from trainer_service.policy.policy import Policy
from trainer_service.rewards.signal_set import RewardSignalSet

_MAX_SQUASHED = 0.999  # The raw action of ±1 would be infinite.
_SMOOTHNESS_SCALE = 0.1  # Actions differ in Q by far less than PPO's standardised advantages do.


@dataclass(frozen=True)
class SACData:
    """The tensors that stay fixed during one update."""

    steps: Batch  # all N, each with the outcome of the last step of its return
    single_steps: Batch  # the same N, each with its own outcome
    rewards: Tensor  # [N, S] discounted sums over up to `n_step` steps
    discounts: Tensor  # [N, S] of the outcome's value, or 0 where no more reward can come
    learning_rate: Tensor  # scalar


@dataclass(frozen=True)
class SACMinibatch:
    """The input of one gradient step of the policy, the critics and the entropy coefficients."""

    data: SACData
    indices: Tensor  # [B] into the data, as a flattened grid of [sequence length, Q]
    loss_weights: Tensor  # [B] summing to 1, and 0 for padding
    noise: Tensor  # [B, K] standard normal, for the reparameterised actions


@dataclass(frozen=True)
class SignalMinibatch:
    """The input of one gradient step of the reward signals' models."""

    steps: Batch  # all single steps that were sampled
    indices: Tensor  # [B] into the steps
    drawn: Mapping[str, Tensor]  # from `RewardSignalSet.draw`


class _PolicySample(NamedTuple):
    """The current policy's actions for a minibatch's observations."""

    continuous: Tensor  # [B, K] a reparameterised sample, through which gradients pass
    probabilities: Tensor  # [B, C] of the discrete choices
    entropies: Tensor  # [B, P]
    reported_entropy: Tensor  # [B] as PPO would report it


class SAC(Optimizer[SACMinibatch | SignalMinibatch]):
    """ML-Agents' SAC. Each update adds the new steps to the replay buffer, and samples from it."""

    replay_buffer: ReplayBuffer

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        assert isinstance(settings.hyperparameters, SACSettings)
        config = settings.hyperparameters
        self._settings = config
        self._max_steps = settings.max_steps
        self._smoothness = settings.smoothness
        self._device = shop.device
        self._rng = shop.rng("sac")
        self._actions = shop.spec.actions
        with shop.seeded():
            self.policy = Policy(shop.spec, settings.policy)
            self.critic = SoftCritics(shop.spec, settings).to(shop.device)
            self.signals = RewardSignalSet(settings.reward_signals, shop)
        self.replay_buffer = ReplayBuffer(settings, shop)
        self.temperature = Temperature(self._actions, config.init_entcoef)
        gamma = max(signal.gamma for signal in self.signals.values())
        self._reward_scale = None
        if config.normalize_returns:
            self._reward_scale = RewardScale(gamma).to(shop.device)
        self._one_hot = OneHot(self._actions).to(shop.device)
        self._actor = nn.ModuleDict({"policy": self.policy, "temperature": self.temperature})
        self._actor_adam = Adam(self._actor.to(shop.device).named_parameters())
        self._critic_adam = Adam(
            (name, each) for name, each in self.critic.named_parameters() if each.requires_grad
        )
        self._value_parameters = flatten_parameters(self.critic.value.parameters())
        self._target_parameters = flatten_parameters(self.critic.target.parameters())
        self._capturer = shop.step_capturer(self.state)

        length = settings.network_settings.sequence_length
        count = config.sequences_per_minibatch(length)  # Q
        self._num_sequences = count
        cells = torch.arange(length * count, device=shop.device)
        self._sequences = Sequences(cells, cells, length)
        self._zero_memory = torch.zeros(count, settings.policy.memory_size, device=shop.device)
        self._rows_per_pass = rows_per_pass(settings, shop)
        self._signal_steps_due = 0.0  # the fraction of a gradient step of the signals' models
        self._demonstrations = _demonstrations_to_replay(settings, shop)

    @override
    @torch.no_grad()
    def prepare(
        self, trajectories: Trajectories, progress: float
    ) -> PreparedUpdate[SACMinibatch | SignalMinibatch]:
        new_steps = self._upload(trajectories)
        self.policy.normalizer.absorb(new_steps.rows.observations, new_steps.decision)
        self.signals.absorb(new_steps)
        new_rewards = self.signals.rewards(new_steps, self._rows_per_pass)
        if self._reward_scale:
            self._reward_scale.absorb(new_rewards)
        if self._demonstrations and self.replay_buffer.is_empty:  # A saved buffer has them already.
            self.replay_buffer.add_demonstrations(self._demonstrations)
            if self._reward_scale:  # The agent may not have earned any reward of its own yet.
                recorded = self._upload(self._demonstrations)
                self._reward_scale.absorb(self.signals.rewards(recorded, self._rows_per_pass))
        sampled = self.replay_buffer.add_and_sample(trajectories)
        if sampled is None:
            return PreparedUpdate((), new_rewards, {}, rounds=0)

        learning_rate = scheduled_learning_rate(self._settings, progress, self._max_steps)
        steps = self._upload(sampled)
        data = self._data(steps, sampled.is_last, learning_rate)
        minibatches = self._minibatches(data, sampled.is_last)
        return PreparedUpdate(
            chain(minibatches, self._signal_minibatches(steps, len(minibatches))),
            new_rewards,
            {
                "Policy/Learning Rate": learning_rate,
                "Policy/Steps Per Update": self._settings.steps_per_update,
            },
            rounds=len(minibatches),
        )

    def _data(self, steps: Batch, is_last: Bools, learning_rate: float) -> SACData:
        """Give each step the return up to its sampled sequence's end, or with memory its own."""
        ends_return = is_last | (self._settings.n_step == 1)
        lasts = np.flatnonzero(ends_return)
        last_of = np.repeat(lasts, np.diff(lasts, prepend=-1))
        lengths = upload(last_of + 1 - np.arange(len(steps)), self._device)
        ends = upload(ends_return, self._device)
        rewards = self.signals.rewards(steps, self._rows_per_pass)
        single_steps = steps
        steps = replace(steps, outcome=steps.outcome[upload(last_of, self._device)])
        sums = []
        discounts = []
        for name, signal in self.signals.items():
            sums.append(discounted_sums(rewards[name], ends, signal.gamma, self._settings.n_step))
            discounts.append(signal.gamma**lengths * ~(steps.terminated & signal.ends_with_episode))
        returns = torch.stack(sums, dim=1)
        return SACData(
            steps=steps,
            single_steps=single_steps,
            rewards=self._reward_scale(returns) if self._reward_scale else returns,
            discounts=torch.stack(discounts, dim=1),
            learning_rate=scalar(learning_rate, self._device),
        )

    def _upload(self, trajectories: Trajectories) -> Batch:
        """Upload steps with their continuous actions squashed, since raw ones are unbounded."""
        steps = Batch.upload(trajectories, self._device, self.policy.continuous_for_unity)
        return replace(steps, rows=replace(steps.rows, continuous=steps.rows.applied))

    def _minibatches(self, data: SACData, is_last: Bools) -> list[SACMinibatch]:
        """Group the sampled sequences by Q. A short sequence is padded with its last step."""
        lasts = np.flatnonzero(is_last)
        firsts = np.r_[0, lasts[:-1] + 1].reshape(-1, 1, self._num_sequences)
        grid = firsts + np.arange(self._sequences.max_length)[:, None]  # [minibatches, length, Q]
        lasts = lasts.reshape(firsts.shape)
        is_real = (grid <= lasts).reshape(len(grid), -1)
        indices = np.minimum(grid, lasts).reshape(is_real.shape)
        loss_weights = (is_real / is_real.sum(axis=1, keepdims=True)).astype(np.float32)
        noise_shape = (*is_real.shape, self._actions.continuous_size)
        noise = self._rng.standard_normal(noise_shape, np.float32)
        uploaded = (upload(array, self._device) for array in (indices, loss_weights, noise))
        return [SACMinibatch(data, *tensors) for tensors in zip(*uploaded, strict=True)]

    def _signal_minibatches(self, steps: Batch, sac_steps: int) -> Iterator[SignalMinibatch]:
        if not self.signals.has_models:
            return
        config = self._settings
        interval = config.reward_signal_steps_per_update or config.steps_per_update
        new_steps_due = sac_steps * (config.steps_per_update / interval)
        count, self._signal_steps_due = divmod(self._signal_steps_due + new_steps_due, 1)
        sampled_indices = self._rng.integers(len(steps), size=(int(count), config.batch_size))
        for indices in upload(sampled_indices, self._device):
            yield SignalMinibatch(steps, indices, self.signals.draw(config.batch_size))

    @override
    def update(self, minibatch: SACMinibatch | SignalMinibatch) -> Mapping[str, Tensor]:
        # Each kind of minibatch has only one shape, so the kind is the key of its captured step.
        run = self._capturer.run
        indices = minibatch.indices
        if isinstance(minibatch, SignalMinibatch):
            key = "signals" if self.signals.can_be_captured else None
            return run(self._signal_gradient_step, key, minibatch.steps, indices, minibatch.drawn)
        return run(
            self._gradient_step,
            "sac",
            minibatch.data,
            indices,
            minibatch.loss_weights,
            minibatch.noise,
        )

    def _gradient_step(
        self, data: SACData, indices: Tensor, loss_weights: Tensor, noise: Tensor
    ) -> dict[str, Tensor]:
        critic = self.critic
        temperature = self.temperature
        steps = data.steps.select(indices)
        observations = self.policy.normalizer(steps.observations)
        sample = self._sample_policy(steps, observations, noise)

        def estimate_q(network: nn.Module, continuous: Tensor) -> Tensor:
            q: Tensor = network([*observations, continuous], self._zero_memory, self._sequences)
            return q

        def mean(per_step: Tensor) -> Tensor:
            return per_step.dot(loss_weights)

        # Q of the stored actions, and of the current policy's. Discrete choices index Q's outputs.
        q1 = estimate_q(critic.q1, steps.applied)
        q2 = estimate_q(critic.q2, steps.applied)
        q1_sampled = q1
        q2_sampled = q2
        if self._actions.continuous_size:
            q1_sampled = estimate_q(critic.q1, sample.continuous)
        q1_policy = self._expected_q(q1_sampled, sample.probabilities)  # [B, S]

        # Targets.
        with torch.no_grad():
            if self._actions.continuous_size:
                q2_sampled = estimate_q(critic.q2, sample.continuous)
            alpha = temperature.log_weights.exp()
            entropy_bonus = sample.entropies @ (alpha * temperature.value_scales)
            q2_policy = self._expected_q(q2_sampled, sample.probabilities)
            value_target = torch.minimum(q1_policy, q2_policy) + entropy_bonus[:, None]
            rewards = data.rewards.index_select(0, indices)
            discounts = data.discounts.index_select(0, indices)
            q_target = rewards + discounts * self._next_values(steps, observations)
            excess_entropy = sample.entropies - temperature.target_entropies(steps.action_mask)
            one_hot_actions = self._one_hot(steps.actions["discrete"])

        # Losses. The policy's Q is summed over the branches, as their entropies are.
        policy_q = max(1, self._actions.branches) * q1_policy.mean(dim=1)
        policy_loss = -mean(policy_q + sample.entropies @ alpha)
        smoothness_statistics = {}
        if self._smoothness:
            change = mean(action_changes(self.policy, data.single_steps.select(indices)))
            policy_loss = policy_loss + _SMOOTHNESS_SCALE * self._smoothness * change
            smoothness_statistics[SMOOTHNESS_LOSS] = change.detach()
        temperature_loss = mean(excess_entropy @ temperature.log_weights)
        values = critic.value(observations, self._zero_memory, self._sequences)[:, :, 0]
        value_error = values - value_target
        q1_error = self._expected_q(q1, one_hot_actions) - q_target
        q2_error = self._expected_q(q2, one_hot_actions) - q_target
        value_loss = 0.5 * mean(value_error.square().mean(dim=1))
        q1_loss = 0.5 * mean(q1_error.square().mean(dim=1))
        q2_loss = 0.5 * mean(q2_error.square().mean(dim=1))

        # Optimizer steps, and the soft update of the target network.
        gradient = self._actor_adam.minimize(policy_loss + temperature_loss, data.learning_rate)
        critic_loss = value_loss + q1_loss + q2_loss
        critic_gradient = self._critic_adam.minimize(critic_loss, data.learning_rate)
        self._target_parameters.lerp_(self._value_parameters, self._settings.tau)
        by_signal = zip(self.signals, (loss_weights @ values.detach()).unbind(), strict=True)
        return {
            "Losses/Policy Loss": policy_loss.detach(),
            "Losses/Value Loss": value_loss.detach(),
            "Losses/Q1 Loss": q1_loss.detach(),
            "Losses/Q2 Loss": q2_loss.detach(),
            **smoothness_statistics,
            **{f"Policy/{name.capitalize()} Value": value for name, value in by_signal},
            ENTROPY: mean(sample.reported_entropy),
            "Policy/Entropy Above Target": mean(excess_entropy.sum(dim=1)),
            EXPLAINED_VARIANCE: explained_variance(q1_error, q_target),
            GRADIENT_NORM: gradient.dot(gradient).sqrt(),
            "Policy/Critic Gradient Norm": critic_gradient.dot(critic_gradient).sqrt(),
            **temperature.statistics(),
        }

    def _signal_gradient_step(
        self, steps: Batch, indices: Tensor, drawn: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return self.signals.update_models(steps.select(indices), drawn)

    def _sample_policy(
        self, steps: Batch, observations: tuple[Tensor, ...], noise: Tensor
    ) -> _PolicySample:
        memory = steps.rows.memory.index_select(0, steps.decision[: self._num_sequences])
        features = self.policy.trunk.unroll(observations, memory, self._sequences)
        continuous = features[:, :0]  # stays empty without continuous actions
        probabilities = features[:, :0]  # stays empty without discrete actions
        entropies = []
        distributions = self.policy.distributions(features, steps.action_mask)
        if gaussian := distributions.get("continuous"):
            raw = gaussian.sample_with(noise)
            continuous = gaussian.for_unity(raw)
            entropies.append(-gaussian.log_prob(raw).sum(dim=1, keepdim=True))
        categorical = distributions.get("discrete")
        if isinstance(categorical, MaskedCategorical):
            log_probs = categorical.all_log_probs()
            probabilities = log_probs.exp()
            entropies.append(-(probabilities * log_probs) @ self.temperature.branch_of)
        with torch.no_grad():
            reported = torch.stack([each.entropy() for each in distributions.values()]).sum(dim=0)
        return _PolicySample(continuous, probabilities, torch.cat(entropies, dim=1), reported)

    def _expected_q(self, q: Tensor, probabilities: Tensor) -> Tensor:
        """Weight Q, [B, S, outputs], by the choices' probabilities, and average the branches."""
        if not self._actions.branches:
            return q[:, :, 0]
        return (q * probabilities[:, None]).sum(dim=2) / self._actions.branches

    def _next_values(self, steps: Batch, observations: tuple[Tensor, ...]) -> Tensor:
        """Return the target network's value of each step's next observation, [B, S]."""
        target = self.critic.target
        memory = self._zero_memory
        if self.policy.settings.memory:  # A critic's memory is zero before a sequence's first step.
            _, memory = target.trunk([each[: self._num_sequences] for each in observations], memory)
        next_observations = self.policy.normalizer(steps.observations_at(steps.outcome))
        values: Tensor = target(next_observations, memory, self._sequences)
        return values[:, :, 0]

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        assert isinstance(settings.hyperparameters, SACSettings)
        self._settings = settings.hyperparameters
        self.replay_buffer.update_settings(self._settings)
        self._max_steps = settings.max_steps
        self.signals.update_settings(settings.reward_signals)

    @override
    def state(self) -> Mapping[str, Tensor]:
        parts = {
            "critic": self.critic.state_dict(),
            "adam": self._actor_adam.state(),
            "critic.adam": self._critic_adam.state(),
            "signals": self.signals.state(),
            "reward_scale": self._reward_scale.state_dict() if self._reward_scale else {},
        }
        return {**self._actor.state_dict(), **prefixed(parts)}


def _demonstrations_to_replay(settings: BehaviorSettings, shop: Workshop) -> Trajectories | None:
    """Load cloning's recordings under `auto`, with their continuous actions from before the tanh.

    Recordings have no memories, and GAIL would take replayed recordings for the agent's own play.
    """
    path = settings.behavioral_cloning and settings.behavioral_cloning.demo_path
    is_suitable = not (settings.network_settings.memory or settings.reward_signals.gail)
    if not (path and settings.auto and is_suitable):
        return None
    recorded = shop.demonstrations(path)
    raw = np.arctanh(recorded.rows.continuous.clip(-_MAX_SQUASHED, _MAX_SQUASHED))
    return replace(recorded, rows=replace(recorded.rows, continuous=raw))
