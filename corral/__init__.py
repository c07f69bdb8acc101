"""A distributed reinforcement-learning trainer for Unity ML-Agents environments.

The names here, in `corral.envs` and in `corral.plugins` are the whole public interface. The other
submodules, and the packages `trainer_service` and `workers`, may change in any release.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import (
    BehaviorStats,
    Finding,
    Frames,
    Ledger,
    LessonStats,
    PlayerStats,
    RunStats,
    SelfPlayStats,
    Summary,
    TimeUse,
    WorkerStats,
    WorkerTime,
)

if TYPE_CHECKING:
    from corral.api import Result, Run, evaluate, start, train
    from corral.client import Client
    from corral.evaluation.scores import Evaluation
    from corral.model import Model, load_model

__all__ = [
    "BehaviorStats",
    "Client",
    "CorralError",
    "Evaluation",
    "Finding",
    "Frames",
    "Ledger",
    "LessonStats",
    "Model",
    "PlayerStats",
    "Result",
    "Run",
    "RunStats",
    "SelfPlayStats",
    "Summary",
    "TimeUse",
    "WorkerStats",
    "WorkerTime",
    "evaluate",
    "load_model",
    "start",
    "train",
]

_LAZY_IMPORTS = {
    "Client": "corral.client",
    "Evaluation": "corral.evaluation.scores",
    **dict.fromkeys(("Model", "load_model"), "corral.model"),
    **dict.fromkeys(("Result", "Run", "evaluate", "start", "train"), "corral.api"),
}


def __getattr__(name: str) -> object:
    """Import gRPC lazily, so that the command can set its environment variables first."""
    if name in ("envs", "plugins"):
        _check_workers_not_shadowed()
        return import_module(f"{__name__}.{name}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_workers_not_shadowed()
    return getattr(import_module(_LAZY_IMPORTS[name]), name)


def _check_workers_not_shadowed() -> None:
    """Fail if a module beside the user's script shadows `workers`, which is a common name."""
    spec = find_spec("workers")
    if spec and spec.origin and Path(spec.origin).parents[1] != Path(__file__).parents[1]:
        raise CorralError(f"{spec.origin} hides corral's own package `workers`. Rename it.")
