"""Proximal policy optimisation that tolerates slightly stale experience."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms import maths
from trainer_service.algorithms.critic import AgentCritic, Critic, CriticInputs, ValueEstimates
from trainer_service.algorithms.optimizer import (
    MIN_ROWS_PER_PASS,
    Optimizer,
    PreparedUpdate,
    prefixed,
)
from trainer_service.buffers.minibatch_sampler import MinibatchIndices, MinibatchSampler
from trainer_service.buffers.packed_episodes import PackedEpisodes
from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.capture.step import Tensors
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import OnPolicySettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.distributions import clip_and_scale
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from trainer_service.rewards.signal_set import RewardSignalSet

MAX_LAG_WEIGHT = 10.0
_VALUE_LOSS_WEIGHT = 0.5


class PPOMinibatch(NamedTuple):
    """All that one gradient step needs.

    Attributes:
        tables: The whole update's: its `Batch`; `proximal_log_probs`, `weighted_advantage` and
            `max_gain`, [N, A]; `returns`, [N, S]; `policy_memory`, [N, M]; the critic's; and the
            scalars `learning_rate` and `beta`.
        hand: Which of their steps.
    """

    tables: Tensors
    hand: MinibatchIndices


class PPO(Optimizer[PPOMinibatch]):
    """ML-Agents' PPO, clipped around the policy as each update finds it and the one that acted."""

    def __init__(
        self,
        settings: BehaviorSettings,
        shop: Workshop,
        make_critic: Callable[[Policy, BehaviorSettings, Workshop], Critic] = AgentCritic,
    ) -> None:
        """Build the networks with fresh weights.

        Args:
            settings: How the behaviour is to be trained.
            shop: What they are built with.
            make_critic: With `GroupCritic`, this is MA-POCA.
        """
        assert isinstance(settings.hyperparameters, OnPolicySettings)
        self._settings, self._device = settings.hyperparameters, shop.device
        with seeded(shop.seed):
            self.policy = Policy(shop.spec, settings.policy)
            self.critic = make_critic(self.policy, settings, shop)
            self.signals = RewardSignalSet(settings.reward_signals, shop)
        networks = nn.ModuleDict({"policy": self.policy, "critic": self.critic}).to(shop.device)
        self._adam = Adam(networks.named_parameters())
        self._capture = shop.capture(self.state)

        batch_size, length = self._settings.batch_size, settings.network_settings.sequence_length
        epochs, self._rows_per_pass = self._settings.num_epoch, max(batch_size, MIN_ROWS_PER_PASS)
        self._sampler = MinibatchSampler(
            batch_size, length, epochs, shop.rng("shuffle"), shop.device
        )

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[PPOMinibatch]:
        steps = Batch.upload(trajectories, self._device, clip_and_scale)
        steps = self.critic.amend(steps, trajectories)
        self.policy.normalizer.absorb(steps.row_observations, steps.decision)
        self.signals.absorb(steps)

        packed = PackedEpisodes(trajectories, self._device, self._rows_per_pass)
        features, memory = self._replay_policy(steps, packed)
        proximal, _ = self.policy.evaluate(
            features[packed.decision], steps.action_mask, steps.actions
        )
        value_estimates = self.critic.estimate_values(steps, packed, features)
        rewards = self.signals.rewards(steps, self._rows_per_pass)
        advantages = self._advantages(rewards, value_estimates, trajectories)
        returns, estimates = advantages + value_estimates.values, {"Value": value_estimates.values}
        if value_estimates.baselines is not None:
            advantages, estimates["Baseline"] = (
                returns - value_estimates.baselines,
                value_estimates.baselines,
            )

        weights = maths.lag_weights(proximal, steps.behavior_log_probs, cap=MAX_LAG_WEIGHT)
        advantage = maths.standardized(advantages.mean(dim=1, keepdim=True))
        versions = trajectories.rows.policy_version[trajectories.decision, None]
        is_initial = upload(versions == 0, self._device)
        schedules = self._schedules(progress)
        tables = {
            **steps.tables(),
            **value_estimates.tables,
            "proximal_log_probs": proximal,
            "weighted_advantage": weights * advantage,
            "max_gain": maths.max_gains(
                advantage, weights, is_initial, epsilon=schedules["epsilon"]
            ),
            "returns": returns,
            "policy_memory": memory[packed.decision],
            **{name: scalar(schedules[name], self._device) for name in ("learning_rate", "beta")},
        }
        statistics: dict[str, Tensor | float] = {
            f"Policy/{name.replace('_', ' ').title()}": value for name, value in schedules.items()
        }
        for kind, by_signal in estimates.items():
            for name, mean in zip(self.signals, by_signal.mean(dim=0), strict=True):
                statistics[f"Policy/{name.capitalize()} {kind} Estimate"] = mean
        hands = self._sampler.sample(trajectories.is_last)
        return PreparedUpdate(map(partial(PPOMinibatch, tables), hands), rewards, statistics)

    @override
    def update(self, minibatch: PPOMinibatch) -> Tensors:
        tables, hand = minibatch
        tensors = hand.tensors() | self.signals.draw(len(hand.steps))
        shape = hand.shape and (*hand.shape, self.critic.members)
        if not self.signals.can_be_captured:
            shape = None
        return self._capture.run(partial(self._step, hand), shape, tables, tensors)

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        assert isinstance(settings.hyperparameters, OnPolicySettings)
        self._settings = settings.hyperparameters

    @override
    def state(self) -> Mapping[str, Tensor]:
        networks = {"policy": self.policy.state_dict(), "critic": self.critic.state_dict()}
        return prefixed({**networks, "adam": self._adam.state(), "signals": self.signals.state()})

    def _step(self, like: MinibatchIndices, tables: Tensors, tensors: Tensors) -> Tensors:
        hand = like.with_tensors(tensors)
        steps = Batch.from_tables(tables).select(hand.steps)
        proximal_log_probs, weighted_advantage, max_gain, returns = (
            tables[name].index_select(0, hand.steps)
            for name in ("proximal_log_probs", "weighted_advantage", "max_gain", "returns")
        )
        inputs = self.policy.normalizer(steps.observations)
        memory = tables["policy_memory"].index_select(0, hand.first_steps)
        features = self.policy.trunk.unroll(inputs, memory, hand.sequences)
        log_probs, entropies = self.policy.evaluate(features, steps.action_mask, steps.actions)
        policy_loss = maths.clipped_policy_loss(
            log_probs, proximal_log_probs, weighted_advantage, max_gain
        )
        critic_loss, critics = self.critic.loss(
            CriticInputs(tables, hand, steps, inputs, features, returns)
        )
        entropy = entropies.mean()
        loss = policy_loss + _VALUE_LOSS_WEIGHT * critic_loss - tables["beta"] * entropy
        self._adam.minimize(loss, tables["learning_rate"])
        return {
            "Losses/Policy Loss": policy_loss.detach().abs(),
            **critics,
            "Policy/Entropy": entropy.detach(),
            **self.signals.learn(steps, tensors),
        }

    def _replay_policy(self, steps: Batch, packed: PackedEpisodes) -> tuple[Tensor, Tensor]:
        """Give each row's features, and the memory before it.

        Memory is worked out anew under the present weights, from what the worker had where each
        timeline begins.
        """
        trunk, normalize = self.policy.trunk, self.policy.normalizer
        encoded = packed.encode(lambda rows: trunk.body(normalize(steps.observations_at(rows))))
        start = steps.columns["memory"][packed.rows[: len(packed.episodes)]]
        return trunk.memory.replay(encoded, start, packed.going_on)

    def _advantages(
        self, rewards: Tensors, value_estimates: ValueEstimates, trajectories: Trajectories
    ) -> Tensor:
        """Say by how much each signal's return exceeds its value, [N, S]."""
        is_last = upload(trajectories.is_last, self._device)
        by_signal = [
            maths.generalized_advantages(
                rewards[name],
                value_estimates.values[:, head],
                value_estimates.next_values[:, head].masked_fill(
                    value_estimates.is_final & signal.ends_with_episode, 0.0
                ),
                is_last,
                gamma=signal.gamma,
                lambd=self._settings.lambd,
            )
            for head, (name, signal) in enumerate(self.signals.items())
        ]
        return torch.stack(by_signal, dim=1)

    def _schedules(self, progress: float) -> dict[str, float]:
        """Move each towards ML-Agents' floor for it."""
        s = self._settings
        courses = {
            "learning_rate": (s.learning_rate_schedule, s.learning_rate, 1e-10),
            "epsilon": (s.epsilon_schedule, s.epsilon, 0.1),
            "beta": (s.beta_schedule, s.beta, 1e-5),
        }
        return {name: maths.scheduled(*course, progress) for name, course in courses.items()}
