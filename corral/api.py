"""Running a job from Python."""

import json
import os
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from corral.cli.commands import train as command
from corral.cli.run_flags import read_run_spec
from corral.runtime.run import run_training
from corral.runtime.signals import catching_signals
from trainer_service.config.base import nearest_name
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import RunStats
from trainer_service.storage.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a run has left.

    Attributes:
        folder: The run's results.
        models: The ONNX file of each behaviour.
        best_models: That of its best policy, once it has played 100 episodes.
        stats: The run as it ended.
    """

    folder: Path
    models: dict[str, Path]
    best_models: dict[str, Path]
    stats: RunStats


def train(config: str | os.PathLike[str] | None = None, **flags: Any) -> Result:
    """Do what `corral train` does. Its lines go to the `logging` module instead of the screen.

    A signal such as Ctrl-C takes its usual effect once the run has been saved.

    Args:
        config: An ML-Agents YAML file.
        **flags: The command's, with underscores: `env="Game"`, `num_envs=4`, `force=True`,
            `env_args=["--level", "2"]`, `set={"behaviors.Ball.max_steps": 1e6}`. None and False
            leave a flag out.

    Raises:
        CorralError: The run could not start or go on. What had been learned is saved.
    """
    known = {name for parameter in command.train.params for name in parameter.opts}
    for name in (f"--{key.replace('_', '-')}" for key in flags):
        if name not in known:  # On a command line it could pass for a shortened flag.
            nearest = nearest_name(name, known)
            raise CorralError(
                f"No such option: {name}." + f" Did you mean {nearest}?" * bool(nearest)
            )
    try:
        values = command.train.make_context("corral.train", list(_words(flags))).params
    except click.ClickException as error:
        raise CorralError(error.format_message()) from None
    spec = read_run_spec(values | {"config": None if config is None else Path(config)}, os.environ)
    with catching_signals() as stop:
        stats = run_training(spec, stop)
    if stop.received is not None:
        signal.raise_signal(stop.received)
    options = spec.settings.checkpoint_settings
    folder = RunFolder(options.results_dir.absolute(), options.run_id)
    models, best_models = (
        {name: path for name in stats.behaviors if (path := folder.model(name, best=best)).exists()}
        for best in (False, True)
    )
    return Result(folder=folder.path, models=models, best_models=best_models, stats=stats)


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    """Spell the flags as a command line, so that both are checked by one definition."""
    for name, value in flags.items():
        if name not in ("env_args", "set") and value is not None and value is not False:
            yield f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
    if not isinstance(assignments := flags.get("set") or {}, Mapping):
        raise CorralError("set is a dict from dotted keys to values.")
    for key, value in assignments.items():
        # NumPy's numbers, which sweeps are fond of, have `item`.
        text = json.dumps(
            value, ensure_ascii=False, default=lambda v: getattr(v, "item", v.__str__)()
        )
        yield f"--set={key}={text}"
    if isinstance(arguments := flags.get("env_args"), str):
        raise CorralError("env_args is a list of words, not one string.")
    if arguments is not None:
        yield from ("--env-args", *map(str, arguments))
