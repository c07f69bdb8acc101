"""Proximal policy optimisation that tolerates slightly stale experience."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.optimizers import maths
from trainer_service.optimizers.adam import Adam
from trainer_service.optimizers.critic import Critic
from trainer_service.optimizers.optimizer import Optimizer, Prepared
from trainer_service.policy.layers import Body, seeded
from trainer_service.policy.policy import Evaluation, Policy
from trainer_service.rewards.batch import Batch, upload
from trainer_service.rewards.registry import REWARD_SIGNALS
from trainer_service.rewards.signal import RewardSignal

MAX_LAG_WEIGHT = 10.0
_VALUE_LOSS_WEIGHT = 0.5
_ROWS_PER_PASS = 4096  # Bounds the memory for activations while a whole buffer is evaluated.


class Schedules(NamedTuple):
    """The hyperparameters that change during a run."""

    learning_rate: float
    epsilon: float
    beta: float


class PPOMinibatch(NamedTuple):
    """Some steps, and what the update has fixed for them."""

    steps: Batch
    proximal_log_probs: Tensor  # [B, A]
    weighted_advantage: Tensor  # [B, A]
    returns: Tensor  # [B, S]
    schedules: Schedules

    def select(self, indices: Tensor) -> "PPOMinibatch":
        """Narrow it.

        Args:
            indices: Of the steps to keep.
        """
        return PPOMinibatch(
            self.steps.select(indices),
            self.proximal_log_probs.index_select(0, indices),
            self.weighted_advantage.index_select(0, indices),
            self.returns.index_select(0, indices),
            self.schedules,
        )


class PPO(Optimizer[PPOMinibatch]):
    """ML-Agents' PPO, with the clip centred on the policy as each update finds it."""

    def __init__(
        self, spec: BehaviorSpec, settings: BehaviorSettings, device: torch.device, seed: int
    ) -> None:
        """Build the networks with fresh weights.

        Args:
            spec: The behaviour's sensors and actions.
            settings: How it is to be trained.
            device: Where to compute.
            seed: Decides the weights and the shuffles, alike on every device.
        """
        self._settings, self._device = settings.hyperparameters, device
        self._shuffler = np.random.default_rng(seed)
        with seeded(seed):
            self.policy = Policy(spec, settings.network_settings)
            body = None if self._settings.shared_critic else Body(spec, settings.network_settings)
            self.critic = Critic(body, self.policy.body.width, settings.reward_signals)
            self.signals: dict[str, RewardSignal] = {
                name: REWARD_SIGNALS[name](spec, signal).to(device)
                for name, signal in settings.reward_signals.items()
            }
        networks = nn.ModuleDict({"policy": self.policy, "critic": self.critic}).to(device)
        self._adam = Adam(networks.named_parameters())

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> Prepared[PPOMinibatch]:
        steps = Batch.upload(trajectories, self._device)
        is_last = upload(trajectories.is_last, self._device)
        self.policy.normalizer.absorb(steps.observations)
        row_log_probs, row_values = self._evaluate_rows(steps)
        values, next_values = row_values[steps.decision], row_values[steps.outcome]

        rewards, by_signal = {}, []
        for head, (name, signal) in enumerate(self.signals.items()):
            rewards[name] = signal.evaluate(steps).scaled
            is_over = steps.terminated & signal.ends_with_episode
            by_signal.append(
                maths.generalized_advantages(
                    rewards[name],
                    values[:, head],
                    next_values[:, head].masked_fill(is_over, 0.0),
                    is_last,
                    gamma=signal.gamma,
                    lambd=self._settings.lambd,
                )
            )
        advantages = torch.stack(by_signal, dim=1)  # [N, S]

        proximal = row_log_probs[steps.decision]
        weights = maths.lag_weights(proximal, steps.behavior_log_probs, cap=MAX_LAG_WEIGHT)
        advantage = maths.standardized(advantages.mean(dim=1, keepdim=True))
        schedules = self._schedules(progress)
        whole = PPOMinibatch(steps, proximal, weights * advantage, advantages + values, schedules)

        statistics: dict[str, Tensor | float] = {
            "Policy/Learning Rate": schedules.learning_rate,
            "Policy/Epsilon": schedules.epsilon,
            "Policy/Beta": schedules.beta,
        }
        for head, name in enumerate(self.signals):
            statistics[f"Policy/{name.capitalize()} Value Estimate"] = values[:, head].mean()
        return Prepared(self._minibatches(whole), rewards, statistics)

    @override
    def update(self, minibatch: PPOMinibatch) -> dict[str, Tensor]:
        schedules = minibatch.schedules
        (log_probs, entropies), values = self._evaluate(minibatch.steps)
        policy_loss = maths.clipped_policy_loss(
            log_probs,
            minibatch.proximal_log_probs,
            minibatch.weighted_advantage,
            epsilon=schedules.epsilon,
        )
        value_loss = nn.functional.mse_loss(values, minibatch.returns)
        entropy = entropies.mean()
        loss = policy_loss + _VALUE_LOSS_WEIGHT * value_loss - schedules.beta * entropy
        self._adam.minimize(loss, schedules.learning_rate)

        statistics = {
            "Losses/Policy Loss": policy_loss.detach().abs(),
            "Losses/Value Loss": value_loss.detach(),
            "Policy/Entropy": entropy.detach(),
        }
        for signal in self.signals.values():
            statistics |= signal.update(minibatch.steps)
        return statistics

    @override
    def state(self) -> Mapping[str, Tensor]:
        parts = {
            "policy": self.policy.state_dict(),
            "critic": self.critic.state_dict(),
            "adam": self._adam.state(),
            **{f"signals.{name}": signal.state_dict() for name, signal in self.signals.items()},
        }
        return {f"{part}.{name}": t for part, state in parts.items() for name, t in state.items()}

    def _evaluate(self, steps: Batch) -> tuple[Evaluation, Tensor]:
        """Run both networks. The values are [B, S]."""
        inputs = self.policy.normalizer(steps.observations)
        features = self.policy.body(inputs)
        evaluation = self.policy.evaluate(features, steps.action_mask, steps.actions)
        return evaluation, self.critic(inputs, features)

    def _evaluate_rows(self, steps: Batch) -> tuple[Tensor, Tensor]:
        """Give each row's log-probabilities, [R, A], and values, [R, S].

        Most rows are both one step's outcome and the next one's decision, so this is half the work
        of evaluating the two apart.
        """
        every_row = torch.arange(len(steps.columns["kind"]), device=self._device)
        passes = [
            self._evaluate(Batch(steps.row_observations, steps.columns, rows, rows))
            for rows in every_row.split(_ROWS_PER_PASS)
        ]
        log_probs = torch.cat([evaluation.log_probs for evaluation, _ in passes])
        return log_probs, torch.cat([values for _, values in passes])

    def _schedules(self, progress: float) -> Schedules:
        """Move each towards ML-Agents' floor for it."""
        s = self._settings
        return Schedules(
            maths.scheduled(s.learning_rate_schedule, s.learning_rate, 1e-10, progress),
            maths.scheduled(s.epsilon_schedule, s.epsilon, 0.1, progress),
            maths.scheduled(s.beta_schedule, s.beta, 1e-5, progress),
        )

    def _minibatches(self, whole: PPOMinibatch) -> Iterator[PPOMinibatch]:
        """Deal as many whole minibatches as ML-Agents would, from one shuffle after another.

        What an epoch leaves over opens the next instead of being skipped, and a single epoch is
        rounded up, so that every step is trained on.
        """
        steps, epochs = len(whole.steps), self._settings.num_epoch
        size = min(self._settings.batch_size, steps)
        count = max(epochs * (steps // size), -(-steps // size))
        order = np.concatenate([self._shuffler.permutation(steps) for _ in range(epochs + 1)])
        for indices in upload(order[: count * size], self._device).split(size):
            yield whole.select(indices)
