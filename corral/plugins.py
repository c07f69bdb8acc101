"""The plugin interface. `docs/plugins.md` lists the stable members."""

from importlib import import_module
from typing import TYPE_CHECKING

from trainer_service.config.rewards import RewardSignalSettings
from trainer_service.stats.writer import StatsWriter
from workers.envs.unity.channels import SideChannel

if TYPE_CHECKING:
    from trainer_service.compute.batch import Batch
    from trainer_service.compute.workshop import Workshop
    from trainer_service.rewards.signal import RewardSignal

__all__ = [
    "Batch",
    "RewardSignal",
    "RewardSignalSettings",
    "SideChannel",
    "StatsWriter",
    "Workshop",
]


def __getattr__(name: str) -> object:
    """Import torch lazily, because a worker that loads a side channel does not need torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("trainer_service.rewards.signal"), name)
