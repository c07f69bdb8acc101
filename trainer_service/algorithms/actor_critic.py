"""The networks that PPO trains: a policy, and a critic with a value head for each reward signal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Self

from torch import Tensor, nn
from typing_extensions import override

from trainer_service.algorithms.return_scale import ReturnScales
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.policy.body import Trunk
from trainer_service.policy.layers import join_columns, xavier_linear
from trainer_service.policy.memory import Sequences
from trainer_service.policy.policy import Policy


class ValueHeads(nn.ModuleDict):
    """A linear head for each of the S reward signals, under the signal's name."""

    def __init__(self, signals: Iterable[str], width: int, outputs: int = 1) -> None:
        super().__init__({name: xavier_linear(width, outputs) for name in signals})

    def forward(self, features: Tensor) -> Tensor:
        """Map features, [B, width], to all heads' estimates, [B, S * outputs]."""
        return join_columns([head(features) for head in self.values()])


class ValueEstimates(NamedTuple):
    """A critic's estimates for all steps of an update, made before the update's gradient steps."""

    values: Tensor  # [N, S] of each step's observation
    next_values: Tensor  # [N, S] of each step's next observation
    is_terminal: Tensor  # [N] whether no more reward can come after the step
    memories: tuple[Tensor, ...]  # [N, M] each: the critic's LSTM states before each step
    baselines: Tensor | None = None  # [N, S] subtracted from the returns in place of the values

    def in_units_of(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function of [N, S] to all estimates."""
        baselines = None if self.baselines is None else convert(self.baselines)
        values = convert(self.values)
        next_values = convert(self.next_values)
        return self._replace(values=values, next_values=next_values, baselines=baselines)

    def statistics(self, signals: Collection[str]) -> dict[str, Tensor]:
        """Return each reward signal's mean estimates, by TensorBoard tag."""
        return {
            f"Policy/{name.capitalize()} {kind} Estimate": mean
            for kind, estimates in (("Value", self.values), ("Baseline", self.baselines))
            if estimates is not None
            for name, mean in zip(signals, estimates.mean(dim=0), strict=True)
        }


class CriticInputs(NamedTuple):
    """A minibatch, with the intermediate results of the policy that a critic can reuse."""

    steps: Batch
    observations: tuple[Tensor, ...]  # normalised
    policy_features: Tensor  # [B, width]
    memories: Sequence[Tensor]  # [Q, M] each: `ValueEstimates.memories` before each sequence
    sequences: Sequences


class Critic(nn.Module, ABC):
    """Estimates the discounted return of each reward signal."""

    heads: ValueHeads

    @abstractmethod
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        """Evaluate all steps of an update. `policy_features` follows the order of `packed.rows`."""

    @abstractmethod
    def loss(self, inputs: CriticInputs, returns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss against the returns, [B, S], and scalars by TensorBoard tag."""


CriticFactory = Callable[[Policy, BehaviorSettings, Workshop], Critic]


class AgentCritic(Critic):
    """PPO's critic, which sees one agent. Under `shared_critic` it reads the policy's trunk."""

    def __init__(self, policy: Policy, settings: BehaviorSettings, shop: Workshop) -> None:
        super().__init__()
        network = settings.network_settings
        self._normalize = policy.normalizer.forward
        self.trunk = None if settings.has_shared_critic else Trunk(shop.spec, network)
        self.heads = ValueHeads(settings.reward_signals.enabled, policy.trunk.width)
        self._episode_memory = CriticMemory(network.memory_size, shop.device)

    @override
    def estimate_values(
        self, steps: Batch, packed: PackedEpisodes, policy_features: Tensor
    ) -> ValueEstimates:
        features = policy_features
        memories = []
        trunk = self.trunk
        if trunk is not None:
            encoded = packed.encode(
                lambda rows: trunk.body(self._normalize(steps.observations_at(rows)))
            )
            features, memory = self._episode_memory.unroll(trunk.memory, encoded, packed)
            memories.append(memory)
        values = self.heads(features)
        return ValueEstimates(
            values[packed.decision], values[packed.outcome], steps.terminated, tuple(memories)
        )

    @override
    def loss(self, inputs: CriticInputs, returns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = inputs.policy_features
        if self.trunk is not None:
            features = self.trunk.unroll(inputs.observations, inputs.memories[0], inputs.sequences)
        loss = nn.functional.mse_loss(self.heads(features), returns)
        return loss, {"Losses/Value Loss": loss.detach()}


class ActorCritic(nn.Module):
    """A policy and its critic, which share the policy's observation normaliser."""

    def __init__(
        self, settings: BehaviorSettings, shop: Workshop, make_critic: CriticFactory
    ) -> None:
        super().__init__()
        self.policy = Policy(shop.spec, settings.policy)
        self.critic = make_critic(self.policy, settings, shop)
        self.return_scales = None
        if settings.hyperparameters.normalize_returns:
            self.return_scales = ReturnScales(settings.reward_signals.enabled)

    def critic_targets(self, returns: Tensor) -> Tensor:
        """Take in an update's returns, [N, S], and return them in the critic's units."""
        scales = self.return_scales
        return returns if scales is None else scales.absorb(returns, self.critic.heads)

    def evaluate_rollout(
        self, steps: Batch, packed: PackedEpisodes
    ) -> tuple[Tensor, Tensor, ValueEstimates]:
        """Run both networks over all steps of an update, each episode in time order.

        The policy's memory is recomputed with the current weights, starting from the memory that
        the worker had at each episode's first row in this update.

        Returns:
            The actions' log-probabilities, [N, A], the policy's memory before each step, [N, M],
            and the critic's estimates.
        """
        policy = self.policy
        trunk = self.policy.trunk
        encoded = packed.encode(
            lambda rows: trunk.body(policy.normalizer(steps.observations_at(rows)))
        )
        initial_memory = steps.rows.memory[packed.rows[: len(packed.episodes)]]
        features, memory = trunk.memory.unroll_packed(encoded, initial_memory, packed.batch_sizes)
        log_probs, _ = policy.evaluate(features[packed.decision], steps.action_mask, steps.actions)
        estimates = self.critic.estimate_values(steps, packed, features)
        if self.return_scales is not None:
            estimates = estimates.in_units_of(self.return_scales.to_returns)
        return log_probs, memory[packed.decision], estimates
