"""`corral.train`, which runs training from Python."""

import gc
import json
import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.runtime.editor_loop import run_editor_loop
from corral.runtime.request import RunRequest, resolve_run_spec
from corral.runtime.run import run_training
from corral.runtime.signals import catch_signals
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import RunStats
from trainer_service.storage.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outputs of a finished run.

    Attributes:
        folder: The run's results folder.
        models: The ONNX file of each behaviour.
        best_models: The ONNX file of each behaviour's best policy, kept after 100 episodes.
        stats: The final statistics.
    """

    folder: Path
    models: dict[str, Path]
    best_models: dict[str, Path]
    stats: RunStats


def train(config: str | os.PathLike[str] | None = None, **flags: Any) -> Result:
    """Train as `corral train` does, with output sent to `logging` instead of the terminal.

    A signal such as Ctrl-C takes its usual effect once the run has been saved.

    Args:
        config: An ML-Agents YAML file.
        **flags: The command's flags, with underscores: `env="Game"`, `num_envs=4`, `force=True`,
            `env_args=["--level", "2"]`, `set={"behaviors.Ball.max_steps": 1e6}`. None and False
            leave a flag out, except that `auto=False` is `--no-auto`.

    Raises:
        CorralError: The run could not start or continue. Training progress so far is saved.
    """
    assignments = _encode_assignments(flags.pop("set", None) or {})
    request = RunRequest.from_flags(None if config is None else Path(config), assignments, flags)
    spec = resolve_run_spec(request, os.environ)
    with catch_signals() as stop:
        stats = (run_editor_loop if spec.stay_open else run_training)(spec, stop)
    gc.collect()  # Frees the run's threads, networks and GPU memory before a sweep's next run.
    if stop.received is not None:
        signal.raise_signal(stop.received)
    options = spec.settings.checkpoint_settings
    folder = RunFolder(
        options.results_dir.absolute(), stats.run_id if spec.stay_open else options.run_id
    )
    models, best_models = (
        {name: path for name in stats.behaviors if (path := folder.model(name, best=best)).exists()}
        for best in (False, True)
    )
    return Result(folder=folder.path, models=models, best_models=best_models, stats=stats)


def _encode_assignments(changes: object) -> list[str]:
    """Encode `set={...}` as the `KEY=YAML` assignments that the configuration loader takes."""
    if not isinstance(changes, Mapping):
        raise CorralError("set is a dict from dotted keys to values.")
    # NumPy numbers, which sweeps often pass, have `item`. Paths and other objects become text.
    encoder = json.JSONEncoder(
        ensure_ascii=False, default=lambda v: getattr(v, "item", v.__str__)()
    )
    return [f"{key}={encoder.encode(value)}" for key, value in changes.items()]
