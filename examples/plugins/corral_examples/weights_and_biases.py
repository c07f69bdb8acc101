"""A stats writer: `stats_writers: {wandb: {project: walkers}}`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb
import yaml
from typing_extensions import override

from corral import Summary
from corral.plugins import StatsWriter


class WeightsAndBiases(StatsWriter):
    """Logs to one W&B run, and plots each behaviour against that behaviour's own step."""

    def __init__(self, folder: Path, **options: Any) -> None:
        """Start the W&B run.

        Args:
            folder: The folder of the corral run.
            **options: Passed to `wandb.init`, such as `project` or `mode: offline`.
        """
        defaults: dict[str, Any] = {"name": folder.name, "dir": folder / "run_logs"}
        self._run = wandb.init(**(defaults | options))

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        self._run.config.update({behavior: yaml.safe_load(settings_yaml)}, allow_val_change=True)
        self._run.define_metric(f"{behavior}/*", step_metric=f"{behavior}/step")

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        scalars = {**summary.scalars, "step": summary.step}
        self._run.log({f"{summary.behavior}/{tag}": value for tag, value in scalars.items()})

    @override
    def close(self) -> None:
        self._run.finish()
