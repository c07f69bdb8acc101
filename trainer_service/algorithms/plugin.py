"""The interface of an algorithm that a plugin adds, and the optimizer that runs one.

Axes: N steps in the rollout, B in a batch, C discrete choices.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms.advantages import generalized_advantages
from trainer_service.algorithms.optimizer import (
    Optimizer,
    PreparedUpdate,
    prefixed,
    rows_per_pass,
    scheduled_learning_rate,
)
from trainer_service.compute.adam import Adam
from trainer_service.compute.batch import Batch, scalar, upload
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import Hyperparameters
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.body import Body
from trainer_service.policy.distributions import MaskedCategorical
from trainer_service.policy.layers import xavier_linear
from trainer_service.policy.policy import Policy
from trainer_service.rewards.signal_set import RewardSignalSet


@dataclass(frozen=True)
class Rollout:
    """The N new steps of an update, with each trajectory's steps in order.

    Attributes:
        rewards: [N] The sum over all reward signals, times their strengths.
        is_last: [N] Whether the step ends its trajectory.
        gamma: The discount of the behaviour's first reward signal.
    """

    batch: Batch
    rewards: Tensor
    is_last: Tensor
    gamma: float

    def advantages(self, values: Tensor, next_values: Tensor, lambd: float) -> Tensor:
        """Compute GAE, [N], from the values of each step's observation and of its next one."""
        next_values = next_values.detach().masked_fill(self.batch.terminated, 0.0)
        return generalized_advantages(
            self.rewards, values.detach(), next_values, self.is_last, gamma=self.gamma, lambd=lambd
        )


class Algorithm(nn.Module, ABC):
    """Gives the losses that train a policy. corral runs, saves and exports the policy.

    Attributes:
        settings: The behaviour's `hyperparameters`, with any change from `corral set`.
        rng: A seeded generator, whose state checkpoints keep.
        statistics: Scalars by TensorBoard tag, which are read after each loss.
    """

    settings_type: ClassVar[type[Hyperparameters]] = Hyperparameters
    """The class that parses `hyperparameters`."""

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        super().__init__()
        self.policy = Policy(shop.spec, settings.policy)
        self.rng = shop.rng("algorithm")
        self.settings = settings.hyperparameters
        self.statistics: dict[str, Tensor] = {}

    @abstractmethod
    def losses(self, rollout: Rollout) -> Iterator[Tensor]:
        """Yield scalar losses. After each, Adam takes a step on all of this module's parameters."""

    def make_network(self, outputs: int) -> nn.Module:
        """Build a network as `network_settings` says, from raw observations to [B, outputs]."""
        return _ObservationNetwork(self.policy, outputs)

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the policy's log-probability of each step's action, [B], and its entropy, [B]."""
        log_probs, entropy = self.policy.evaluate(
            self._features(batch), batch.action_mask, batch.actions
        )
        return log_probs.sum(dim=1), entropy

    def logits(self, batch: Batch) -> Tensor:
        """Return the logits of all discrete choices, [B, C], with the masked ones far below."""
        distributions = self.policy.distributions(self._features(batch), batch.action_mask)
        discrete = distributions.get("discrete")
        if not isinstance(discrete, MaskedCategorical):
            raise CorralError(f"{type(self).__name__} needs discrete actions, and there are none.")
        return discrete.logits

    def _features(self, batch: Batch) -> Tensor:
        features: Tensor = self.policy.trunk.body(self.policy.normalizer(batch.observations))
        return features


class _ObservationNetwork(nn.Module):
    def __init__(self, policy: Policy, outputs: int) -> None:
        super().__init__()
        # A deep copy, such as a target network, shares a function but would clone a method's owner.
        self._normalize: Callable[..., Any] = lambda readings: policy.normalizer(readings)
        self.body = Body(policy.spec, policy.settings)
        self.head = xavier_linear(self.body.width, outputs)

    def forward(self, observations: tuple[Tensor, ...]) -> Tensor:
        outputs: Tensor = self.head(self.body(self._normalize(observations)))
        return outputs


class PluginOptimizer(Optimizer[Tensor]):
    """Steps Adam on each loss of an `Algorithm`, and the reward signals' models as often."""

    def __init__(self, settings: BehaviorSettings, shop: Workshop) -> None:
        if settings.network_settings.memory:
            raise CorralError(
                f"The algorithm {settings.trainer_type!r} is a plugin, and cannot train `memory`."
            )
        with shop.seeded():
            algorithm = plugins.ALGORITHMS.make(settings.trainer_type, settings, shop)
            self._signals = RewardSignalSet(settings.reward_signals, shop)
        if not isinstance(algorithm, Algorithm):
            raise CorralError(f"{settings.trainer_type} is not a corral.plugins.Algorithm.")
        self._algorithm = algorithm.to(shop.device)
        self.policy = algorithm.policy
        parameters = ((name, p) for name, p in algorithm.named_parameters() if p.requires_grad)
        self._adam = Adam(parameters, allows_unused=True)
        self._max_steps = settings.max_steps
        self._device = shop.device
        self._rng = shop.rng("signals")
        self._rows_per_pass = rows_per_pass(settings, shop)

    @override
    @torch.no_grad()
    def prepare(self, trajectories: Trajectories, progress: float) -> PreparedUpdate[Tensor]:
        steps = Batch.upload(trajectories, self._device, self.policy.continuous_for_unity)
        self._steps = steps
        self.policy.normalizer.absorb(steps.rows.observations, steps.decision)
        self._signals.absorb(steps)
        rewards = self._signals.rewards(steps, self._rows_per_pass)
        rollout = Rollout(
            batch=steps,
            rewards=torch.stack(list(rewards.values())).sum(dim=0),
            is_last=upload(trajectories.is_last, self._device),
            gamma=next(iter(self._signals.values())).gamma,
        )
        rate = scheduled_learning_rate(self._algorithm.settings, progress, self._max_steps)
        self._learning_rate = scalar(rate, self._device)
        return PreparedUpdate(self._losses(rollout), rewards, {"Policy/Learning Rate": rate})

    def _losses(self, rollout: Rollout) -> Iterator[Tensor]:
        """Yield the plugin's losses. As a generator, this runs after `prepare`'s `no_grad`."""
        name = type(self._algorithm).__name__
        problem = f"{name}.losses must yield tensors of one number, such as means."
        losses: object = self._algorithm.losses(rollout)
        if not isinstance(losses, Iterator | list | tuple):
            raise CorralError(problem)
        for loss in losses:
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise CorralError(problem)
            yield loss

    @override
    def update(self, minibatch: Tensor) -> Mapping[str, Tensor]:
        self._adam.minimize(minibatch, self._learning_rate)
        statistics = {"Losses/Loss": minibatch, **self._algorithm.statistics}
        if self._signals.has_models:
            size = self._algorithm.settings.batch_size
            chosen = upload(self._rng.integers(len(self._steps), size=size), self._device)
            statistics |= self._signals.update_models(
                self._steps.select(chosen), self._signals.draw(size)
            )
        return {tag: torch.as_tensor(value).detach().float() for tag, value in statistics.items()}

    @override
    def update_settings(self, settings: BehaviorSettings) -> None:
        self._algorithm.settings = settings.hyperparameters
        self._max_steps = settings.max_steps

    @override
    def state(self) -> Mapping[str, Tensor]:
        parts = {"adam": self._adam.state(), "signals": self._signals.state()}
        return {**self._algorithm.state_dict(), **prefixed(parts)}
