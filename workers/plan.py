"""What a worker is told on its own machine. The learner has no say in what gets run."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trainer_service.config.run import EnvSettings
from trainer_service.transport.endpoints import Address


class _Plan(BaseModel, frozen=True):
    """Travels through the standard library's JSON, which alone keeps bytes that are not UTF-8."""

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), default=str)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))


class PlayerPlan(_Plan, frozen=True):
    """How to start players.

    Attributes:
        env: Which simulation, on which ports, and how patiently.
        no_graphics: Start every player without a window.
        no_graphics_monitor: Start every player but number 0 without a window.
        logs: An absolute folder for their logs.
        working_dir: The user's, against which relative paths are read.
        environ: The user's environment variables, free of what Ray needs.
    """

    env: EnvSettings
    no_graphics: bool = False
    no_graphics_monitor: bool = False
    logs: Path
    working_dir: Path
    environ: dict[str, str]


class WorkerPlan(_Plan, frozen=True):
    """One worker's job.

    Attributes:
        learner: Where to report.
        numbers: The run-wide numbers of its players.
        players: How to start them.
    """

    learner: Address
    numbers: tuple[int, ...]
    players: PlayerPlan


class PoolPlan(_Plan, frozen=True):
    """All the workers of a local run.

    Attributes:
        workers: Their jobs.
        ray_folder: A private folder for an embedded Ray, or None to run one worker without Ray.
    """

    workers: tuple[WorkerPlan, ...]
    ray_folder: Path | None
