"""The algorithms, by `trainer_type`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from trainer_service.algorithms.cloning import BehavioralCloning
from trainer_service.algorithms.distillation import Distillation
from trainer_service.algorithms.optimizer import Optimizer
from trainer_service.algorithms.plugin import PluginOptimizer
from trainer_service.algorithms.poca import GroupCritic
from trainer_service.algorithms.ppo import PPO
from trainer_service.algorithms.sac import SAC
from trainer_service.buffers.group_buffer import GroupBuffer
from trainer_service.buffers.rollout_buffer import RolloutBuffer
from trainer_service.compute.workshop import Workshop
from trainer_service.config.algorithms import SACSettings
from trainer_service.config.behavior import BehaviorSettings

_SAC_GRADIENT_STEPS_PER_UPDATE = 32


class Factories(NamedTuple):
    """Factories for an optimizer, and for the buffer that collects each update's new steps."""

    optimizer: Callable[[BehaviorSettings, Workshop], Optimizer[Any]]
    buffer: Callable[[BehaviorSettings], RolloutBuffer]


def _on_policy_buffer(
    buffer_type: type[RolloutBuffer], settings: BehaviorSettings
) -> RolloutBuffer:
    length = settings.network_settings.sequence_length
    return buffer_type(settings.hyperparameters.buffer_size, settings.time_horizon, length)


def _sac_buffer(settings: BehaviorSettings) -> RolloutBuffer:
    """Make a small buffer. Workers wait while it is full, which enforces `steps_per_update`."""
    assert isinstance(settings.hyperparameters, SACSettings)
    steps = max(
        1, round(_SAC_GRADIENT_STEPS_PER_UPDATE * settings.hyperparameters.steps_per_update)
    )
    return RolloutBuffer(steps, time_horizon=1, window_steps=steps)


ALGORITHMS = {
    "ppo": Factories(PPO, partial(_on_policy_buffer, RolloutBuffer)),
    "poca": Factories(
        partial(PPO, make_critic=GroupCritic), partial(_on_policy_buffer, GroupBuffer)
    ),
    "sac": Factories(SAC, _sac_buffer),
}


_PLUGIN = Factories(PluginOptimizer, partial(_on_policy_buffer, RolloutBuffer))


def build_buffer(settings: BehaviorSettings) -> RolloutBuffer:
    return ALGORITHMS.get(settings.trainer_type, _PLUGIN).buffer(settings)


def build_optimizer(settings: BehaviorSettings, shop: Workshop) -> Optimizer[Any]:
    """Build the optimizer that a behaviour's settings describe.

    Raises:
        CorralError: The settings do not suit the behaviour.
    """
    optimizer = ALGORITHMS.get(settings.trainer_type, _PLUGIN).optimizer(settings, shop)
    if settings.behavioral_cloning is None:
        return optimizer
    if settings.behavioral_cloning.teacher:
        return Distillation(optimizer, settings, shop)
    return BehavioralCloning(optimizer, settings, shop)
