"""Building blocks, initialised as ML-Agents initialises them."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer_service.config.behavior import NetworkSettings
from trainer_service.core.errors import CorralError, NotSupportedError
from trainer_service.core.specs import BehaviorSpec

_global_generator = threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Have torch's global CPU generator to oneself, so that threads cannot disturb each other.

    Args:
        seed: Where its sequence starts inside the block.
    """
    with _global_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def linear(inputs: int, outputs: int, *, gain: float) -> nn.Linear:
    """Make a linear layer with normal weights and no initial bias.

    Args:
        inputs: Its input width.
        outputs: Its output width.
        gain: The weights' standard deviation, times the root of `inputs`.
    """
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


class Body(nn.Module):
    """Joins an agent's observations and passes them through layers with Swish."""

    def __init__(self, spec: BehaviorSpec, settings: NetworkSettings) -> None:
        """Build the layers.

        Args:
            spec: Gives the sensors.
            settings: Gives the depth and the width.

        Raises:
            CorralError: There is nothing to observe, or a sensor needs a missing feature.
        """
        super().__init__()
        observed = sum(math.prod(sensor.shape) for sensor in spec.observations)
        if observed == 0:
            raise CorralError(
                f"The behavior {spec.name!r} observes nothing. In Unity, add a sensor or set the "
                "Vector Observation Space Size."
            )
        has_goal = any(sensor.is_goal for sensor in spec.observations)
        if has_goal and settings.goal_conditioning_type == "hyper":
            raise NotSupportedError(
                f"{spec.name!r} has a goal signal, for which `goal_conditioning_type: none` works, "
                "but the default, `hyper`,"
            )
        self.width = settings.hidden_units
        inputs = [observed, *[self.width] * (settings.num_layers - 1)]
        self.layers = nn.ModuleList(linear(size, self.width, gain=1.0) for size in inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Compute features, [B, H].

        Args:
            inputs: Normalised observations, [B, *shape] for each sensor.
        """
        features = torch.cat(list(inputs), dim=1)
        for layer in self.layers:
            features = nn.functional.silu(layer(features))
        return features
