"""Summaries as TensorBoard event files, under ML-Agents' tags."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter
from typing_extensions import override

from trainer_service.core.run_stats import Summary
from trainer_service.stats.writer import StatsWriter


class TensorBoardWriter(StatsWriter):
    """Keeps one event file for each behaviour."""

    def __init__(self, folder_of: Callable[[str], Path]) -> None:
        """Open nothing until a behaviour appears.

        Args:
            folder_of: Gives a behaviour's folder from its name.
        """
        self._folder_of = folder_of
        self._writers: dict[str, SummaryWriter] = {}

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        # A killed run's summaries may reach past its checkpoint. TensorBoard hides the purged ones.
        purge_step = step + 1 if step else None
        writer = SummaryWriter(self._folder_of(behavior), purge_step=purge_step)
        writer.add_text("Hyperparameters", textwrap.indent(settings_yaml, "    "), step)
        self._writers[behavior] = writer

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        writer = self._writers[summary.behavior]
        for tag, value in summary.scalars.items():
            writer.add_scalar(tag, value, summary.step)
        for tag, values in samples.items():
            writer.add_histogram(f"{tag}_hist", np.array(values), summary.step)
        writer.flush()

    @override
    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
