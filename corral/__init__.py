"""A distributed reinforcement-learning trainer for Unity ML-Agents environments.

The names here, in `corral.envs` and in `corral.plugins` are the whole public interface. The other
submodules, and the packages `trainer_service` and `workers`, may change in any release.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from trainer_service.core.errors import CorralError

if TYPE_CHECKING:
    from corral.api import Result, Run, evaluate, start, train
    from corral.client import Client
    from corral.evaluation.scores import Evaluation
    from corral.model import Model, load_model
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

_STATS = "trainer_service.core.stats.run_stats"
_LAZY_IMPORTS = {
    "BehaviorStats": _STATS,
    "Client": "corral.client",
    "Evaluation": "corral.evaluation.scores",
    "Finding": _STATS,
    "Frames": _STATS,
    "Ledger": _STATS,
    "LessonStats": _STATS,
    "Model": "corral.model",
    "PlayerStats": _STATS,
    "Result": "corral.api",
    "Run": "corral.api",
    "RunStats": _STATS,
    "SelfPlayStats": _STATS,
    "Summary": _STATS,
    "TimeUse": _STATS,
    "WorkerStats": _STATS,
    "WorkerTime": _STATS,
    "evaluate": "corral.api",
    "load_model": "corral.model",
    "start": "corral.api",
    "train": "corral.api",
}


def __getattr__(name: str) -> object:
    """Import each name at its first use.

    So `corral --help` loads no NumPy, and the command sets gRPC's variables before gRPC loads.
    """
    if name in ("envs", "plugins"):
        _check_workers_not_shadowed()
        return import_module(f"{__name__}.{name}")
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _check_workers_not_shadowed()
    return getattr(import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    """List the lazy names too, so that a notebook completes them."""
    return sorted({*globals(), *__all__})


def _check_workers_not_shadowed() -> None:
    """Fail if a module beside the user's script shadows `workers`, which is a common name."""
    spec = find_spec("workers")
    if spec and spec.origin and Path(spec.origin).parents[1] != Path(__file__).parents[1]:
        raise CorralError(f"{spec.origin} hides corral's own package `workers`. Rename it.")
