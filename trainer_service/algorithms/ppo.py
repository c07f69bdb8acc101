"""Proximal policy optimisation (arXiv 1707.06347) that tolerates slightly stale experience.

`PPO.prepare` computes the advantages and samples the minibatches. `PPO._gradient_step` computes the
loss of one minibatch and steps Adam.

Axes: N steps in the update, B in a minibatch, A action dimensions and branches, S reward signals,
M memory size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.algorithms.action_noise import adapting_noise, lowest_log_std
from trainer_service.algorithms.actor_critic import (
    ActorCritic,
    AgentCritic,
    CriticFactory,
    CriticInputs,
    ValueEstimates,
)
from trainer_service.algorithms.advantages import generalized_advantages, standardized
from trainer_service.algorithms.losses import clipped_policy_loss, lag_weights, max_gains
from trainer_service.algorithms.magnet import MAGNET_LOSS, Magnet
from trainer_service.algorithms.matching import distance_to_targets
from trainer_service.algorithms.optimizer import (
    Optimizer,
    PreparedUpdate,
    prefixed,
    rows_per_pass,
    scheduled,
    scheduled_learning_rate,
)
from trainer_service.algorithms.smoothness import SMOOTHNESS_LOSS, action_changes
from trainer_service.algorithms.statistics import approximate_kl, clip_fraction, explained_variance
from trainer_service.buffers.minibatch_sampler import MinibatchIndices, MinibatchSampler
from trainer_service.buffers.packed_episodes import PackedEpisodes
from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.soap import SOAP
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import OnPolicySettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.stats.update_stats import (
    APPROXIMATE_KL,
    ENTROPY,
    EXPLAINED_VARIANCE,
    GRADIENT_NORM,
)
from trainer_service.core.trajectories import Trajectories
from trainer_service.rewards.signal_set import RewardSignalSet

_MAX_LAG_WEIGHT = 10.0
_VALUE_LOSS_WEIGHT = 0.5
# In layers that it shares with the policy, a critic of standardised returns would dominate.
_SHARED_VALUE_LOSS_WEIGHT = 0.1
# Where ML-Agents' linear schedules end.
_MIN_EPSILON = 0.1
_MIN_BETA = 1e-5
_MIN_NOISE_FLOOR = 1e-3


@dataclass(frozen=True)
class PPOData:
    """The tensors that stay fixed during one update."""

    steps: Batch  # all N
    proximal_log_probs: Tensor  # [N, A] under the policy at the start of the update
    weighted_advantages: Tensor  # [N, A] standardised, times the importance weights for policy lag
    max_gains: Tensor  # [N, A] where the objective is clipped
    returns: Tensor  # [N, S] in the units of the critic's outputs
    policy_memory: Tensor  # [N, M] before each step
    critic_memories: tuple[Tensor, ...]  # [N, M] each, before each step
    learning_rate: Tensor  # scalar
    beta: Tensor  # scalar: the entropy coefficient
    lowest_log_std: Tensor | None  # [1, K] under `noise_floor`
    magnet: Tensor  # scalar: the strength of the pull
    magnet_actions: Mapping[str, Tensor]  # [N, any] by kind of action. Empty without a magnet.


@dataclass(frozen=True)
class PPOMinibatch:
    """B of an update's steps, as indices into the update's data."""

    data: PPOData
    indices: MinibatchIndices


class PPO(Optimizer[PPOMinibatch]):
    """ML-Agents' PPO, corrected for policy lag. With a `GroupCritic` it is MA-POCA."""

    def __init__(
        self, settings: BehaviorSettings, shop: Workshop, make_critic: CriticFactory = AgentCritic
    ) -> None:
        assert isinstance(settings.hyperparameters, OnPolicySettings)
        self._settings = settings.hyperparameters
        self._max_steps = settings.max_steps
        self._smoothness = settings.smoothness
        self._device = shop.device
        with shop.seeded():
            self.networks = ActorCritic(settings, shop, make_critic).to(shop.device)
            self.signals = RewardSignalSet(settings.reward_signals, shop)
        self.policy = self.networks.policy
        self.critic = self.networks.critic
        self._value_loss_weight = _VALUE_LOSS_WEIGHT
        if settings.has_shared_critic and self._settings.normalize_returns:
            self._value_loss_weight = _SHARED_VALUE_LOSS_WEIGHT
        self._magnet = Magnet(self.policy, shop.device) if self._settings.magnet else None
        self._adam = _make_adam(self.networks, self._settings)
        self._capturer = shop.step_capturer(self.state)
        self._rows_per_pass = rows_per_pass(settings, shop)
        self._sampler = MinibatchSampler(
            self._settings.batch_size,
            settings.network_settings.sequence_length,
            self._settings.num_epoch,
            shop.rng("shuffle"),
            shop.device,
        )

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[PPOMinibatch]:
        config = self._settings
        position = progress, self._max_steps
        learning_rate = scheduled_learning_rate(config, *position)
        epsilon = scheduled(config.epsilon_schedule, config.epsilon, _MIN_EPSILON, *position)
        beta = scheduled(config.beta_schedule, config.beta, _MIN_BETA, *position)

        self._adam.begin_update()

        steps = Batch.upload(trajectories, self._device, self.policy.continuous_for_unity)
        self.policy.normalizer.absorb(steps.rows.observations, steps.decision)
        self.signals.absorb(steps)

        # Workers run no critic, and may have run an older policy, so evaluate both networks here.
        packed = PackedEpisodes(trajectories, self._device, self._rows_per_pass)
        proximal_log_probs, policy_memory, estimates = self.networks.evaluate_rollout(steps, packed)
        magnet_actions = {}
        if self._magnet:
            self._magnet.follow(len(trajectories) / config.magnet_steps)
            magnet_actions = self._magnet.describe(steps, packed)

        # Advantages and returns. The policy follows the mean advantage over the reward signals.
        rewards = self.signals.rewards(steps, self._rows_per_pass)
        advantages = self._advantages(rewards, estimates, trajectories)
        returns = advantages + estimates.values
        if estimates.baselines is not None:
            advantages = returns - estimates.baselines
        advantages = standardized(advantages.mean(dim=1, keepdim=True))

        # The parts of the clipped objective that do not depend on the policy being trained.
        weights = lag_weights(proximal_log_probs, steps.behavior_log_probs, cap=_MAX_LAG_WEIGHT)
        versions = trajectories.rows.policy_version[trajectories.decision, None]
        is_initial = upload(versions == 0, self._device)
        data = PPOData(
            steps=steps,
            proximal_log_probs=proximal_log_probs,
            weighted_advantages=weights * advantages,
            max_gains=max_gains(advantages, weights, is_initial, epsilon=epsilon),
            returns=self.networks.critic_targets(returns),
            policy_memory=policy_memory,
            critic_memories=estimates.memories,
            learning_rate=scalar(learning_rate, self._device),
            beta=scalar(beta, self._device),
            lowest_log_std=self._lowest_log_std(progress),
            magnet=scalar(config.magnet, self._device),
            magnet_actions=magnet_actions,
        )

        # Shuffled minibatches for all epochs.
        minibatches = [
            PPOMinibatch(data, indices) for indices in self._sampler.sample(trajectories.is_last)
        ]
        statistics: dict[str, Tensor | float] = {
            "Policy/Learning Rate": learning_rate,
            "Policy/Epsilon": epsilon,
            "Policy/Beta": beta,
            "Policy/Epochs": config.num_epoch,
            "Policy/Capped Lag Weights": (weights >= _MAX_LAG_WEIGHT).float().mean(),
            EXPLAINED_VARIANCE: explained_variance(estimates.values - returns, returns),
            **estimates.statistics(self.signals.keys()),
        }
        measure = partial(self._measure_change, data, minibatches[0].indices, epsilon)
        return PreparedUpdate(minibatches, rewards, statistics, measure_change=measure)

    def _lowest_log_std(self, progress: float) -> Tensor | None:
        """The floor falls with the learning rate, so that a step stays small beside the noise."""
        config = self._settings
        if not config.noise_floor:
            return None
        schedule = config.learning_rate_schedule
        floor = scheduled(schedule, config.noise_floor, _MIN_NOISE_FLOOR, progress, self._max_steps)
        return lowest_log_std(self.policy, floor)

    @torch.no_grad()
    def _measure_change(
        self, data: PPOData, indices: MinibatchIndices, epsilon: float
    ) -> dict[str, Tensor]:
        """Compare the policy with the proximal one, on one minibatch."""
        policy = self.policy
        steps = data.steps.select(indices.steps)
        observations = policy.normalizer(steps.observations)
        memory = indices.gather_first(data.policy_memory)
        features = policy.trunk.unroll(observations, memory, indices.sequences)
        log_probs, _ = policy.evaluate(features, steps.action_mask, steps.actions)
        log_ratios = log_probs - indices.gather(data.proximal_log_probs)
        return {
            APPROXIMATE_KL: approximate_kl(log_ratios),
            "Policy/Clip Fraction": clip_fraction(log_ratios, epsilon),
        }

    def _advantages(
        self, rewards: Mapping[str, Tensor], estimates: ValueEstimates, trajectories: Trajectories
    ) -> Tensor:
        """Compute GAE advantages for each reward signal, [N, S]."""
        is_last = upload(trajectories.is_last, self._device)
        by_signal = [
            generalized_advantages(
                rewards[name],
                estimates.values[:, head],
                estimates.next_values[:, head].masked_fill(
                    estimates.is_terminal & signal.ends_with_episode, 0.0
                ),
                is_last,
                gamma=signal.gamma,
                lambd=self._settings.lambd,
            )
            for head, (name, signal) in enumerate(self.signals.items())
        ]
        return torch.stack(by_signal, dim=1)

    @override
    def update(self, minibatch: PPOMinibatch) -> Mapping[str, Tensor]:
        """Run `_gradient_step`, or the captured copy of it for minibatches of this shape."""
        data = minibatch.data
        indices = minibatch.indices
        drawn = self.signals.draw(indices.steps.numel())
        key = (indices.shape, data.steps.group_size) if self.signals.can_be_captured else None
        return self._capturer.run(self._gradient_step, key, data, indices, drawn)

    def _gradient_step(
        self, data: PPOData, indices: MinibatchIndices, drawn: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        # Gather the minibatch.
        steps = data.steps.select(indices.steps)
        proximal_log_probs = indices.gather(data.proximal_log_probs)
        advantages = indices.gather(data.weighted_advantages)
        max_gain = indices.gather(data.max_gains)
        returns = indices.gather(data.returns)
        policy_memory = indices.gather_first(data.policy_memory)
        critic_memories = [indices.gather_first(memory) for memory in data.critic_memories]

        # Policy loss, value loss and entropy bonus.
        observations = self.policy.normalizer(steps.observations)
        features = self.policy.trunk.unroll(observations, policy_memory, indices.sequences)
        log_probs, entropies = self.policy.evaluate(features, steps.action_mask, steps.actions)
        policy_loss = clipped_policy_loss(log_probs, proximal_log_probs, advantages, max_gain)
        value_loss, value_statistics = self.critic.loss(
            CriticInputs(steps, observations, features, critic_memories, indices.sequences), returns
        )
        entropy = entropies.mean()
        loss = policy_loss + self._value_loss_weight * value_loss - data.beta * entropy
        penalties = {}
        if self._magnet:
            distributions = self.policy.distributions(features, steps.action_mask)
            distance = distance_to_targets(distributions, data.magnet_actions, indices)
            loss = loss + data.magnet * distance
            penalties[MAGNET_LOSS] = distance.detach()
        if self._smoothness:
            change = action_changes(self.policy, steps).mean()
            loss = loss + self._smoothness * change
            penalties[SMOOTHNESS_LOSS] = change.detach()

        # Optimizer steps: the policy and the critic, and then the reward signals' models.
        with adapting_noise(self.policy, data.lowest_log_std):
            gradient = self._adam.minimize(loss, data.learning_rate)
        return {
            "Losses/Policy Loss": policy_loss.detach().abs(),
            **value_statistics,
            **penalties,
            ENTROPY: entropy.detach(),
            GRADIENT_NORM: gradient.dot(gradient).sqrt(),
            **self.signals.update_models(steps, drawn),
        }

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        assert isinstance(settings.hyperparameters, OnPolicySettings)
        self._settings = settings.hyperparameters
        self._max_steps = settings.max_steps
        self.signals.update_settings(settings.reward_signals)
        batch_size = self._settings.batch_size
        if batch_size != self._sampler.batch_size:
            self._capturer.clear()
        epochs = self._settings.num_epoch
        self._sampler = replace(self._sampler, batch_size=batch_size, epochs=epochs)

    @override
    def state(self) -> Mapping[str, Tensor]:
        parts = {"adam": self._adam.state(), "signals": self.signals.state()}
        if self._magnet:  # Like the rest of `adam`, it may be missing from a checkpoint.
            parts["adam.magnet"] = self._magnet.state()
        return {**self.networks.state_dict(), **prefixed(parts)}


def _make_adam(networks: ActorCritic, settings: OnPolicySettings) -> Adam:
    parameters = dict(networks.named_parameters())
    if settings.optimizer == "adam":
        return Adam(parameters.items())
    hidden = [name for name, each in parameters.items() if each.ndim > 1 and "heads." not in name]
    return SOAP(parameters.items(), rotated=hidden)
