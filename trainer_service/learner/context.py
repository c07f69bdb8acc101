"""What the trainers of one run share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from trainer_service.config.run import RunSettings
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.league import League
from trainer_service.stats.history import History
from trainer_service.stats.writer import StatsWriter


@dataclass(frozen=True)
class RunContext:
    """The run, as one behaviour's trainer sees it.

    Attributes:
        settings: The run's.
        device: Where they compute.
        lockstep: Whether workers stand still during updates.
        curriculum: Hears of their episodes.
        league: Runs self-play.
        history: Keeps their summaries.
        writers: Where those go, the history included.
        elapsed_s: The run's clock.
        borrow_cores: Told during updates whether the workers stand still.
        holds_folder: Says whether the run's folder may still be written.
        write_status: Brings the run's status files up to date.
    """

    settings: RunSettings
    device: torch.device
    lockstep: bool
    curriculum: Curriculum
    league: League
    history: History
    writers: Sequence[StatsWriter]
    elapsed_s: Callable[[], float]
    borrow_cores: Callable[[bool], None]
    holds_folder: Callable[[], bool]
    write_status: Callable[[], None]
