"""Building blocks, initialised as ML-Agents initialises them."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer_service.core.specs import ActionSpec
from trainer_service.policy.dense import Dense

_global_generator_lock = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed and lock torch's global CPU generator for a block, and restore its state afterwards."""
    with _global_generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def can_skip_work(tensor: Tensor) -> bool:
    """Whether shapes may depend on a tensor's values. In an export or on a GPU they may not."""
    return tensor.is_cpu and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def linear(inputs: int, outputs: int, *, gain: float) -> nn.Linear:
    """Make a linear layer with zero bias and normal weights of deviation gain / sqrt(inputs)."""
    layer = Dense(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


def xavier_linear(inputs: int, outputs: int, *, gain: float = 1.0) -> nn.Linear:
    """Make a linear layer with zero bias and Xavier uniform weights."""
    layer = Dense(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def layer_norm(features: Tensor) -> Tensor:
    """Standardise along the last axis, which must have a fixed length. Nothing is learned."""
    return nn.functional.layer_norm(features, [int(features.shape[-1])])


class HyperLinear(nn.Module):
    """A linear layer whose weights a hypernetwork computes from each agent's goal."""

    def __init__(self, inputs: int, outputs: int, goal_size: int) -> None:
        """Initialise so that the generated weights are about as large as an ordinary layer's."""
        super().__init__()
        self._inputs = inputs
        self._outputs = outputs
        self._goals_repeat = True
        self.goal_layers = nn.Sequential(
            linear(goal_size, outputs, gain=1.0),
            nn.SiLU(),
            linear(outputs, outputs, gain=1.0),
            nn.SiLU(),
        )
        self.generator = Dense(outputs, inputs * outputs)
        bound = 1 / math.sqrt(inputs * outputs)
        nn.init.uniform_(self.generator.weight, -bound, bound)
        nn.init.zeros_(self.generator.bias)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor, goal: Tensor) -> Tensor:
        """Map features, [B, inputs], to [B, outputs] under each agent's goal, [B, goal_size]."""
        if self._goals_repeat and can_skip_work(goal) and not goal.requires_grad:
            distinct, which = goal.unique(dim=0, return_inverse=True)
            if len(distinct) <= self._outputs // 2:  # as with one-hot goals
                products = features @ self._weights(distinct)  # [distinct, B, outputs]
                return products[which, torch.arange(len(goal))] + self.bias
            # Looking for repeated goals again would only keep the step from being captured.
            self._goals_repeat = False
        product = features.reshape(-1, 1, self._inputs) @ self._weights(goal)
        return product.reshape(-1, self._outputs) + self.bias

    def _weights(self, goal: Tensor) -> Tensor:
        weights: Tensor = self.generator(layer_norm(self.goal_layers(goal)))
        return weights.reshape(-1, self._inputs, self._outputs)


class OneHot(nn.Module):
    """One-hot encodes each discrete branch, of which there may be none."""

    offsets: Tensor

    def __init__(self, actions: ActionSpec) -> None:
        super().__init__()
        self._choices = actions.choices
        sizes = torch.tensor(actions.branch_sizes, dtype=torch.int64)
        self.register_buffer("offsets", sizes.cumsum(0) - sizes, persistent=False)

    def forward(self, discrete: Tensor) -> Tensor:
        """Map choices, [B, D], to floats, [B, C]."""
        zeros = torch.zeros(len(discrete), self._choices, device=discrete.device)
        return zeros.scatter_(1, discrete + self.offsets, 1.0)


def join_columns(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate tensors of [B, any]. Unlike `torch.cat`, this does not copy a single one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)
