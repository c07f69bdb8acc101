"""An algorithm: advantage actor-critic (arXiv 1602.01783), which trains on each step once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corral.plugins import Algorithm, Hyperparameters, Rollout, Workshop


class A2CSettings(Hyperparameters):
    """The keys under `hyperparameters`, besides `batch_size`, `buffer_size` and `learning_rate`."""

    beta: float = 0.01
    lambd: float = 0.95


class A2C(Algorithm):
    """Takes one gradient step for each `batch_size` steps of a rollout."""

    settings_type = A2CSettings
    settings: A2CSettings

    def __init__(self, behavior: Any, shop: Workshop) -> None:
        super().__init__(behavior, shop)
        self.critic = self.make_network(outputs=1)

    def losses(self, rollout: Rollout) -> Iterator[Tensor]:
        steps = rollout.batch
        with torch.no_grad():
            values = self.critic(steps.observations)[:, 0]
            next_values = self.critic(steps.observations_at(steps.outcome))[:, 0]
        advantages = rollout.advantages(values, next_values, self.settings.lambd)
        returns = values + advantages
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        order = torch.from_numpy(self.rng.permutation(len(steps))).to(values.device)
        minibatches = max(1, len(steps) // self.settings.batch_size)
        for rows in order.tensor_split(minibatches):
            batch = steps.select(rows)
            log_probs, entropy = self.evaluate(batch)
            predicted = self.critic(batch.observations)[:, 0]
            value_loss = (predicted - returns[rows]).square().mean()
            self.statistics = {"Losses/Value Loss": value_loss, "Policy/Entropy": entropy.mean()}
            gain = log_probs * advantages[rows] + self.settings.beta * entropy
            yield 0.5 * value_loss - gain.mean()
