"""The algorithms, by `trainer_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.errors import NotSupportedError
from trainer_service.optimizers.cloning import Cloning
from trainer_service.optimizers.experience import Experience
from trainer_service.optimizers.optimizer import Optimizer
from trainer_service.optimizers.ppo import PPO
from trainer_service.optimizers.rollout_buffer import RolloutBuffer


class Algorithm(NamedTuple):
    """How to make the two halves of a trainer."""

    optimizer: Callable[[BehaviorSettings, Workshop], Optimizer[Any]]
    experience: Callable[[BehaviorSettings], Experience]


def _rollout_buffer(settings: BehaviorSettings) -> Experience:
    return RolloutBuffer(
        settings.hyperparameters.buffer_size,
        settings.time_horizon,
        settings.network_settings.sequence_length,
    )


ALGORITHMS = {"ppo": Algorithm(PPO, _rollout_buffer)}


def build_optimizer(settings: BehaviorSettings, shop: Workshop) -> Optimizer[Any]:
    """Make the optimizer that a behaviour's settings describe.

    Args:
        settings: The behaviour's.
        shop: What it is built with.

    Raises:
        CorralError: The settings do not suit the behaviour, or ask for a missing feature.
    """
    for feature in settings.unsupported.values():
        raise NotSupportedError(f"{feature}, which {shop.spec.name!r} asks for,")
    optimizer = ALGORITHMS[settings.trainer_type].optimizer(settings, shop)
    return Cloning(optimizer, settings, shop) if settings.behavioral_cloning else optimizer
