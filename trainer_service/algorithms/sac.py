"""Soft actor-critic (arXiv 1801.01290), with learned entropy weights (arXiv 1812.05905)."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms import maths
from trainer_service.algorithms.optimizer import (
    MIN_ROWS_PER_PASS,
    Optimizer,
    PreparedUpdate,
    prefixed,
)
from trainer_service.algorithms.sac_critics import SoftCritics, Temperature
from trainer_service.buffers.replay_buffer import ReplayBuffer
from trainer_service.compute.adam import Adam, as_one_block
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.capture.step import GradientStep, Tensors
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import SACSettings
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.distributions import MaskedCategorical
from trainer_service.policy.layers import OneHot, seeded
from trainer_service.policy.memory import Sequences
from trainer_service.policy.policy import Policy
from trainer_service.rewards.signal_set import RewardSignalSet


class SACMinibatch(NamedTuple):
    """One gradient step, of the agent or else of the reward signals.

    Attributes:
        step: Which of the two.
        tables: The whole update's: the `Batch` of its replayed steps; their `rewards` and
            `discounts`, [N, S]; and the `learning_rate`.
        hand: Its `steps`, [B], and whatever else differs between minibatches.
    """

    step: GradientStep
    tables: Tensors
    hand: Tensors


class _Proposal(NamedTuple):
    """What the policy would do now."""

    continuous: Tensor  # [B, K] a sample, through which gradients pass
    choices: Tensor  # [B, C] probabilities
    entropies: Tensor  # [B, P] of each of `Temperature`'s parts
    reported_entropy: Tensor  # [B] as PPO would report it


class SAC(Optimizer[SACMinibatch]):
    """ML-Agents' SAC. It learns from its replay buffer, to which each update adds the new steps."""

    replay_buffer: ReplayBuffer

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        """Build the networks with fresh weights.

        Args:
            settings: With `trainer_type: sac`.
            shop: What they are built with.
        """
        assert isinstance(settings.hyperparameters, SACSettings)
        self._settings = own = settings.hyperparameters
        self._device, self._rng, self._actions = shop.device, shop.rng("sac"), shop.spec.actions
        with seeded(shop.seed):
            self.policy = Policy(shop.spec, settings.policy)
            self.critic = SoftCritics(shop.spec, settings).to(shop.device)
            self.signals = RewardSignalSet(settings.reward_signals, shop)
        self.replay_buffer = ReplayBuffer(settings, shop)
        self.temperature = Temperature(self._actions, own.init_entcoef)
        self._one_hot = OneHot(self._actions).to(shop.device)
        self._actor = nn.ModuleDict({"policy": self.policy, "temperature": self.temperature})
        self._actor_adam = Adam(self._actor.to(shop.device).named_parameters())
        self._critic_adam = Adam(
            (n, p) for n, p in self.critic.named_parameters() if p.requires_grad
        )
        self._value_weights = as_one_block(self.critic.value.parameters())
        self._target_weights = as_one_block(self.critic.target.parameters())
        self._capture = shop.capture(self.state)

        length = settings.network_settings.sequence_length
        self._per_hand = own.sequences(length)  # Q
        self._sequences = Sequences(
            torch.arange(length * self._per_hand, device=shop.device), length
        )
        self._blank = torch.zeros(self._per_hand, settings.policy.memory_size, device=shop.device)
        self._rows_per_pass = max(own.batch_size, MIN_ROWS_PER_PASS)
        signal_steps_apart = own.reward_signal_steps_per_update or own.steps_per_update
        self._signal_rate = self.signals.learns * own.steps_per_update / signal_steps_apart
        self._owed_signal_steps = 0.0

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[SACMinibatch]:
        fresh, own = self._upload(trajectories), self._settings
        self.policy.normalizer.absorb(fresh.row_observations, fresh.decision)
        self.signals.absorb(fresh)
        fresh_rewards = self.signals.rewards(fresh, self._rows_per_pass)
        if (replayed := self.replay_buffer.add_and_sample(trajectories)) is None:
            return PreparedUpdate((), fresh_rewards, {}, rounds=0)

        steps = self._upload(replayed)
        discounts = [
            signal.gamma * ~(steps.terminated & signal.ends_with_episode)
            for signal in self.signals.values()
        ]
        rewards = self.signals.rewards(steps, self._rows_per_pass).values()
        rate = maths.scheduled(own.learning_rate_schedule, own.learning_rate, 1e-10, progress)
        tables = {
            **steps.tables(),
            "rewards": torch.stack(list(rewards), dim=1),
            "discounts": torch.stack(discounts, dim=1),
            "learning_rate": scalar(rate, self._device),
        }
        agents = [SACMinibatch(self._step, tables, hand) for hand in self._deal(replayed)]
        signals = (
            SACMinibatch(self._signal_step, tables, hand)
            for hand in self._deal_to_signals(len(replayed), len(agents))
        )
        statistics = {"Policy/Learning Rate": rate}
        return PreparedUpdate(chain(agents, signals), fresh_rewards, statistics, rounds=len(agents))

    @override
    def update(self, minibatch: SACMinibatch) -> Tensors:
        step, tables, hand = minibatch
        if step == self._signal_step and not self.signals.can_be_captured:
            return step(tables, hand)
        return self._capture.run(step, step == self._step, tables, hand)  # Each has one shape.

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        assert isinstance(settings.hyperparameters, SACSettings)
        self._settings = settings.hyperparameters

    @override
    def state(self) -> Mapping[str, Tensor]:
        others = {
            "critic": self.critic.state_dict(),
            "adam": self._actor_adam.state(),
            "critic.adam": self._critic_adam.state(),
            "signals": self.signals.state(),
        }
        return {**self._actor.state_dict(), **prefixed(others)}

    def _step(self, tables: Tensors, hand: Tensors, /) -> Tensors:
        critic, temperature = self.critic, self.temperature
        steps = Batch.from_tables(tables).select(hand["steps"])
        inputs = self.policy.normalizer(steps.observations)
        proposal = self._propose(steps, inputs, hand)

        def estimate_q(network: nn.Module, continuous: Tensor) -> Tensor:
            estimates: Tensor = network([*inputs, continuous], self._blank, self._sequences)
            return estimates

        def mean(per_step: Tensor) -> Tensor:
            return per_step.dot(hand["shares"])

        q1, q2 = q1_proposed, q2_proposed = [
            estimate_q(network, steps.applied) for network in (critic.q1, critic.q2)
        ]
        if self._actions.continuous_size:
            q1_proposed = estimate_q(critic.q1, proposal.continuous)
        q1_expected = self._weigh(q1_proposed, proposal.choices)  # [B, S]

        with torch.no_grad():
            if self._actions.continuous_size:
                q2_proposed = estimate_q(critic.q2, proposal.continuous)
            weights = temperature.log_weights.exp()
            bonus = proposal.entropies @ (weights * temperature.shares)
            q2_expected = self._weigh(q2_proposed, proposal.choices)
            value_goal = torch.minimum(q1_expected, q2_expected) + bonus[:, None]
            rewards, discounts = (
                tables[name].index_select(0, hand["steps"]) for name in ("rewards", "discounts")
            )
            q_goal = rewards + discounts * self._target_values(steps, inputs)
            surplus = proposal.entropies - temperature.targets(steps.action_mask)
            taken = self._one_hot(steps.actions["discrete"])

        # Summed over the branches, as their entropies are.
        gain = max(1, self._actions.branches) * q1_expected.mean(dim=1)
        policy_loss = -mean(gain + proposal.entropies @ weights)
        temperature_loss = mean(surplus @ temperature.log_weights)
        values = critic.value(inputs, self._blank, self._sequences)[:, :, 0]
        errors = {
            "Value": values - value_goal,
            "Q1": self._weigh(q1, taken) - q_goal,
            "Q2": self._weigh(q2, taken) - q_goal,
        }
        losses = {name: 0.5 * mean(error.square().mean(dim=1)) for name, error in errors.items()}

        rate = tables["learning_rate"]
        self._actor_adam.minimize(policy_loss + temperature_loss, rate)
        self._critic_adam.minimize(losses["Value"] + losses["Q1"] + losses["Q2"], rate)
        self._target_weights.lerp_(self._value_weights, self._settings.tau)
        by_signal = zip(self.signals, (hand["shares"] @ values.detach()).unbind(), strict=True)
        return {
            "Losses/Policy Loss": policy_loss.detach(),
            **{f"Losses/{name} Loss": loss.detach() for name, loss in losses.items()},
            **{f"Policy/{name.capitalize()} Value": value for name, value in by_signal},
            "Policy/Entropy": mean(proposal.reported_entropy),
            **temperature.statistics(),
        }

    def _signal_step(self, tables: Tensors, hand: Tensors, /) -> Tensors:
        return self.signals.learn(Batch.from_tables(tables).select(hand["steps"]), hand)

    def _propose(self, steps: Batch, inputs: tuple[Tensor, ...], hand: Tensors) -> _Proposal:
        memory = steps.columns["memory"].index_select(0, steps.decision[: self._per_hand])
        features = self.policy.trunk.unroll(inputs, memory, self._sequences)
        continuous = choices = features[:, :0]
        entropies, distributions = [], self.policy.distributions(features, steps.action_mask)
        if gaussian := distributions.get("continuous"):
            raw = gaussian.sample_with(hand["noise"])
            continuous = gaussian.for_unity(raw)
            entropies.append(-gaussian.log_prob(raw).sum(dim=1, keepdim=True))
        if isinstance(categorical := distributions.get("discrete"), MaskedCategorical):
            log_probs = categorical.all_log_probs()
            choices = log_probs.exp()
            entropies.append(-(choices * log_probs) @ self.temperature.branch_of)
        with torch.no_grad():
            reported = torch.stack([each.entropy() for each in distributions.values()]).sum(dim=0)
        return _Proposal(continuous, choices, torch.cat(entropies, dim=1), reported)

    def _weigh(self, estimates: Tensor, choices: Tensor) -> Tensor:
        """Take Q, [B, S, outputs], under some probabilities, [B, C], as a mean over branches."""
        if not self._actions.branches:
            return estimates[:, :, 0]
        return (estimates * choices[:, None]).sum(dim=2) / self._actions.branches

    def _target_values(self, steps: Batch, inputs: tuple[Tensor, ...]) -> Tensor:
        """Value each step's outcome, [B, S]. A critic's memory is blank where a sequence begins."""
        target, memory = self.critic.target, self._blank
        if self.policy.settings.memory:
            _, memory = target.trunk([each[: self._per_hand] for each in inputs], memory)
        after = self.policy.normalizer(steps.observations_at(steps.outcome))
        values: Tensor = target(after, memory, self._sequences)
        return values[:, :, 0]

    def _upload(self, trajectories: Trajectories) -> Batch:
        """Squash the actions for all readers, since before the tanh they have no bounds."""
        steps = Batch.upload(trajectories, self._device, torch.tanh)
        return steps.with_columns(continuous=steps.columns["applied"])

    def _deal(self, replayed: Trajectories) -> Iterator[Tensors]:
        """Lay out hands of [length, Q] steps. A short sequence's last step pads it, at no share."""
        lasts = np.flatnonzero(replayed.is_last)
        firsts = np.r_[0, lasts[:-1] + 1].reshape(-1, 1, self._per_hand)
        steps = firsts + np.arange(self._sequences.longest)[:, None]
        lasts = lasts.reshape(firsts.shape)
        is_real = (steps <= lasts).reshape(len(steps), -1)
        noise_shape = (*is_real.shape, self._actions.continuous_size)
        hands = {
            "steps": np.minimum(steps, lasts).reshape(is_real.shape),
            "shares": (is_real / is_real.sum(axis=1, keepdims=True)).astype(np.float32),
            "noise": self._rng.standard_normal(noise_shape, np.float32),
        }
        for hand in zip(*(upload(each, self._device) for each in hands.values()), strict=True):
            yield dict(zip(hands, hand, strict=True))

    def _deal_to_signals(self, steps: int, agent_hands: int) -> Iterator[Tensors]:
        size, owed = self._settings.batch_size, agent_hands * self._signal_rate
        count, self._owed_signal_steps = divmod(self._owed_signal_steps + owed, 1)
        for chosen in upload(self._rng.integers(steps, size=(int(count), size)), self._device):
            yield {"steps": chosen, **self.signals.draw(size)}
