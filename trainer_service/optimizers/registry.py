"""The algorithms, by `trainer_type`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.optimizers.cloning import Cloning
from trainer_service.optimizers.experience import Experience
from trainer_service.optimizers.group_buffer import GroupBuffer
from trainer_service.optimizers.group_critic import GroupCritic
from trainer_service.optimizers.optimizer import Optimizer
from trainer_service.optimizers.ppo import PPO
from trainer_service.optimizers.replay_buffer import ReplayBuffer
from trainer_service.optimizers.rollout_buffer import RolloutBuffer
from trainer_service.optimizers.sac import SAC


class Algorithm(NamedTuple):
    """How to make the two halves of a trainer."""

    optimizer: Callable[[BehaviorSettings, Workshop], Optimizer[Any]]
    experience: Callable[[BehaviorSettings, Workshop], Experience]


def _used_once(kind: type[RolloutBuffer], settings: BehaviorSettings, _: Workshop) -> Experience:
    length = settings.network_settings.sequence_length
    return kind(settings.hyperparameters.buffer_size, settings.time_horizon, length)


ALGORITHMS = {
    "ppo": Algorithm(PPO, partial(_used_once, RolloutBuffer)),
    "poca": Algorithm(partial(PPO, make_critic=GroupCritic), partial(_used_once, GroupBuffer)),
    "sac": Algorithm(SAC, ReplayBuffer),
}


def build_optimizer(settings: BehaviorSettings, shop: Workshop) -> Optimizer[Any]:
    """Make the optimizer that a behaviour's settings describe.

    Args:
        settings: The behaviour's.
        shop: What it is built with.

    Raises:
        CorralError: The settings do not suit the behaviour.
    """
    optimizer = ALGORITHMS[settings.trainer_type].optimizer(settings, shop)
    return Cloning(optimizer, settings, shop) if settings.behavioral_cloning else optimizer
