"""What the trainers of one run share."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from trainer_service.config.run import RunSettings
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.self_play.league import League
from trainer_service.stats.history import History
from trainer_service.stats.writer import StatsWriter
from trainer_service.storage.run_folder import RunFolder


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
        folder: The run's.
        spare_folder: Gives the one for what cannot be saved there, making it the first time.
        write_status: Brings the run's status files up to date.
        is_stopping: Set once the trainers have been told to stop.
        exporting: Held while a model is exported, so that a stop can pass the others that wait.
    """

    settings: RunSettings
    device: torch.device
    lockstep: bool
    curriculum: Curriculum
    league: League
    history: History
    writers: Sequence[StatsWriter]
    elapsed_s: Callable[[], float]
    folder: RunFolder
    spare_folder: Callable[[], RunFolder]
    write_status: Callable[[], None]
    is_stopping: threading.Event = field(default_factory=threading.Event)
    exporting: threading.Lock = field(default_factory=threading.Lock)
