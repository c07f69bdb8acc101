"""Proximal policy optimisation that tolerates slightly stale experience."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.dealing import Dealer, Hand
from trainer_service.compute.step import Tensors
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import PPOSettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.optimizers import maths
from trainer_service.optimizers.critic import Critic
from trainer_service.optimizers.optimizer import Optimizer, Prepared, prefixed
from trainer_service.optimizers.timelines import CarriedMemory, Timelines
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from trainer_service.policy.trunk import Trunk
from trainer_service.rewards.registry import REWARD_SIGNALS

MAX_LAG_WEIGHT = 10.0
_VALUE_LOSS_WEIGHT = 0.5
_LEAST_ROWS_PER_PASS = 256


class PPOMinibatch(NamedTuple):
    """All that one gradient step needs.

    Attributes:
        tables: The whole update's: its `Batch`; `proximal_log_probs` and `weighted_advantage`,
            [N, A]; `returns`, [N, S]; `memory_before_i`, [N, M], for each trunk; and the scalars
            `learning_rate`, `epsilon` and `beta`.
        hand: Which of their steps.
    """

    tables: Tensors
    hand: Hand


class _Review(NamedTuple):
    """What the networks make of an update's steps before it changes them."""

    log_probs: Tensor  # [N, A]
    values: Tensor  # [N, S]
    next_values: Tensor  # [N, S]
    memories: list[Tensor]  # [N, M] before each step, for each trunk


class PPO(Optimizer[PPOMinibatch]):
    """ML-Agents' PPO, with the clip centred on the policy as each update finds it."""

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        """Build the networks with fresh weights.

        Args:
            settings: How the behaviour is to be trained.
            shop: What they are built with.
        """
        assert isinstance(settings.hyperparameters, PPOSettings)
        self._settings, self._device = settings.hyperparameters, shop.device
        network, signals = settings.network_settings, settings.reward_signals.enabled
        with seeded(shop.seed):
            self.policy = Policy(shop.spec, network)
            own_trunk = None if self._settings.shared_critic else Trunk(shop.spec, network)
            self.critic = Critic(own_trunk, self.policy.trunk.width, signals)
            self.signals = {name: REWARD_SIGNALS[name](s, shop) for name, s in signals.items()}
        networks = nn.ModuleDict({"policy": self.policy, "critic": self.critic}).to(shop.device)
        self._adam = Adam(networks.named_parameters())
        self._capture = shop.capture(self.state)
        # The policy reads the first and the critic the last, which may be the same.
        self._trunks = [self.policy.trunk, *([own_trunk] if own_trunk else [])]
        self._critic_memory = CarriedMemory(network.memory_size, shop.device)

        batch_size, epochs = self._settings.batch_size, self._settings.num_epoch
        self._dealer = Dealer(
            batch_size, network.sequence_length, epochs, shop.rng("shuffle"), shop.device
        )
        # So that evaluating a whole buffer needs little more memory than training does.
        self._rows_per_pass = max(batch_size, _LEAST_ROWS_PER_PASS)

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> Prepared[PPOMinibatch]:
        steps = Batch.upload(trajectories, self._device)
        is_last = upload(trajectories.is_last, self._device)
        self.policy.normalizer.absorb(steps.row_observations, steps.decision)
        proximal, values, next_values, memories = self._review(steps, trajectories)

        rewards, by_signal, passes = {}, [], steps.split(self._rows_per_pass)
        for head, (name, signal) in enumerate(self.signals.items()):
            signal.absorb(steps)
            rewards[name] = torch.cat([signal.evaluate(part).scaled for part in passes])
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

        weights = maths.lag_weights(proximal, steps.behavior_log_probs, cap=MAX_LAG_WEIGHT)
        advantage = maths.standardized(advantages.mean(dim=1, keepdim=True))
        schedules = self._schedules(progress)
        tables = {
            **steps.tables(),
            "proximal_log_probs": proximal,
            "weighted_advantage": weights * advantage,
            "returns": advantages + values,
            **{f"memory_before_{i}": memory for i, memory in enumerate(memories)},
            **{name: scalar(value, self._device) for name, value in schedules.items()},
        }
        statistics: dict[str, Tensor | float] = {
            f"Policy/{name.replace('_', ' ').title()}": value for name, value in schedules.items()
        }
        for head, name in enumerate(self.signals):
            statistics[f"Policy/{name.capitalize()} Value Estimate"] = values[:, head].mean()
        hands = self._dealer.deal(trajectories.is_last)
        return Prepared(map(partial(PPOMinibatch, tables), hands), rewards, statistics)

    @override
    def update(self, minibatch: PPOMinibatch) -> Tensors:
        tables, hand = minibatch
        tensors = hand.tensors()
        for signal in self.signals.values():
            tensors |= signal.draw(len(hand.steps))
        return self._capture.run(partial(self._step, hand), hand.shape, tables, tensors)

    @override
    def state(self) -> Mapping[str, Tensor]:
        networks = {"policy": self.policy.state_dict(), "critic": self.critic.state_dict()}
        signals = {f"signals.{name}": signal.state() for name, signal in self.signals.items()}
        return prefixed({**networks, "adam": self._adam.state(), **signals})

    def _step(self, like: Hand, tables: Tensors, tensors: Tensors) -> Tensors:
        hand = like.with_tensors(tensors)
        steps = Batch.from_tables(tables).select(hand.steps)
        proximal_log_probs, weighted_advantage, returns = (
            tables[name].index_select(0, hand.steps)
            for name in ("proximal_log_probs", "weighted_advantage", "returns")
        )
        inputs, features = self.policy.normalizer(steps.observations), []
        for i, trunk in enumerate(self._trunks):
            memory = tables[f"memory_before_{i}"].index_select(0, hand.first_steps)
            features.append(trunk.unroll(inputs, memory, hand.sequences))
        log_probs, entropies = self.policy.evaluate(features[0], steps.action_mask, steps.actions)
        policy_loss = maths.clipped_policy_loss(
            log_probs, proximal_log_probs, weighted_advantage, epsilon=tables["epsilon"]
        )
        value_loss = nn.functional.mse_loss(self.critic(features[-1]), returns)
        entropy = entropies.mean()
        loss = policy_loss + _VALUE_LOSS_WEIGHT * value_loss - tables["beta"] * entropy
        self._adam.minimize(loss, tables["learning_rate"])

        statistics = {
            "Losses/Policy Loss": policy_loss.detach().abs(),
            "Losses/Value Loss": value_loss.detach(),
            "Policy/Entropy": entropy.detach(),
        }
        for signal in self.signals.values():
            statistics |= signal.update(steps, tensors)
        return statistics

    def _review(self, steps: Batch, trajectories: Trajectories) -> _Review:
        """Run the networks through each episode's rows in order.

        Memory is worked out anew under the present weights, from where each timeline begins: the
        policy's from what the worker had there, and the critic's from the previous update.
        """
        timelines = Timelines(trajectories, self._device)
        encoded: list[list[Tensor]] = [[] for _ in self._trunks]
        for rows in timelines.rows.split(self._rows_per_pass):
            inputs = self.policy.normalizer(steps.observations_at(rows))
            for trunk, parts in zip(self._trunks, encoded, strict=True):
                parts.append(trunk.body(inputs))

        first_rows = timelines.rows[: len(timelines.episodes)]
        starts = steps.columns["memory"][first_rows], self._critic_memory.recall(timelines)
        features, memories = zip(
            *(
                trunk.replay(torch.cat(parts), start, timelines.going_on)
                for trunk, parts, start in zip(self._trunks, encoded, starts, strict=False)
            ),
            strict=True,
        )
        self._critic_memory.keep(timelines, memories[-1], trajectories.open_episodes)

        decision, values = timelines.decision, self.critic(features[-1])
        evaluation = self.policy.evaluate(features[0][decision], steps.action_mask, steps.actions)
        before_steps = [memory[decision] for memory in memories]
        return _Review(
            evaluation.log_probs, values[decision], values[timelines.outcome], before_steps
        )

    def _schedules(self, progress: float) -> dict[str, float]:
        """Move each towards ML-Agents' floor for it."""
        s = self._settings
        courses = {
            "learning_rate": (s.learning_rate_schedule, s.learning_rate, 1e-10),
            "epsilon": (s.epsilon_schedule, s.epsilon, 0.1),
            "beta": (s.beta_schedule, s.beta, 1e-5),
        }
        return {name: maths.scheduled(*course, progress) for name, course in courses.items()}
