"""The plugin interface. `docs/reference/plugin-api.md` lists the stable members."""

from importlib import import_module
from typing import TYPE_CHECKING

from trainer_service.config.algorithms import Hyperparameters
from trainer_service.config.rewards import RewardSignalSettings
from trainer_service.stats.writer import StatsWriter
from workers.envs.unity.channels import SideChannel

if TYPE_CHECKING:
    from trainer_service.algorithms.plugin import Algorithm, Rollout
    from trainer_service.compute.batch import Batch
    from trainer_service.compute.workshop import Workshop
    from trainer_service.rewards.signal import RewardSignal

__all__ = [
    "Algorithm",
    "Batch",
    "Hyperparameters",
    "RewardSignal",
    "RewardSignalSettings",
    "Rollout",
    "SideChannel",
    "StatsWriter",
    "Workshop",
]

_LAZY_MODULES = {
    "Algorithm": "trainer_service.algorithms.plugin",
    "Batch": "trainer_service.compute.batch",
    "RewardSignal": "trainer_service.rewards.signal",
    "Rollout": "trainer_service.algorithms.plugin",
    "Workshop": "trainer_service.compute.workshop",
}


def __getattr__(name: str) -> object:
    """Import torch lazily, because a worker that loads a side channel does not need torch."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
