"""A distributed reinforcement-learning trainer for Unity ML-Agents environments.

What is listed here and in `corral.plugins` is the whole Python interface. The other submodules, and
the packages `trainer_service` and `workers`, may change in any release.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import (
    BehaviorStats,
    Ledger,
    LessonStats,
    PlayerStats,
    RunStats,
    Summary,
    TimeUse,
    WorkerStats,
    WorkerTime,
)

if TYPE_CHECKING:
    from corral.api import Result, train
    from corral.client import Client

__all__ = [
    "BehaviorStats",
    "Client",
    "CorralError",
    "Ledger",
    "LessonStats",
    "PlayerStats",
    "Result",
    "RunStats",
    "Summary",
    "TimeUse",
    "WorkerStats",
    "WorkerTime",
    "train",
]

_ON_DEMAND = {"Client": "corral.client", "Result": "corral.api", "train": "corral.api"}


def __getattr__(name: str) -> object:
    """Import gRPC only on demand, so that the command can set itself up first."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_that_workers_is_ours()
    return getattr(import_module(_ON_DEMAND[name]), name)


def _check_that_workers_is_ours() -> None:
    """Python looks beside the user's script first, and `workers` is a common name."""
    found = find_spec("workers")
    if found and found.origin and Path(found.origin).parents[1] != Path(__file__).parents[1]:
        raise CorralError(f"{found.origin} hides corral's own package `workers`. Rename it.")
