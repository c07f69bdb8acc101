"""What a worker is told on its own machine. The learner has no say in what gets run."""

import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core.protocol import Notice
from trainer_service.transport.endpoints import LearnerEndpoint

STUCK_AT_START = (
    "A worker has hung before its first step. If its environment is only slow to load, raise "
    "--timeout-wait."
)
_LEAST_PATIENCE_S = 15.0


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
    environ: dict[str, str] = Field(repr=False)

    @classmethod
    def of(
        cls, settings: RunSettings, logs: Path, working_dir: Path, environ: Mapping[str, str]
    ) -> Self:
        """Take from a run's settings what concerns the start of its players.

        Args:
            settings: The run's.
            logs: As the attribute.
            working_dir: The same.
            environ: The same.
        """
        return cls(
            env=settings.env_settings,
            no_graphics=settings.engine_settings.no_graphics,
            no_graphics_monitor=settings.engine_settings.no_graphics_monitor,
            logs=logs,
            working_dir=working_dir,
            environ=dict(environ),
        )

    def is_headless(self, number: int) -> bool:
        """Say whether a build is launched without graphics.

        Args:
            number: The player's.
        """
        return self.no_graphics or (self.no_graphics_monitor and number != 0)


class WorkerPlan(_Plan, frozen=True):
    """One worker's job.

    Attributes:
        learner: Where to report.
        numbers: Those of its players, which choose their ports and name their logs.
        players: How to start them.
        name: For people.
        host: Where it runs, for people.
        is_essential: Whether the run ends when it fails, or when its Editor leaves Play mode.
        has_stepped: Whether its players ran under a worker that it replaces, so are known to work.
        device: Where it runs the policy, by torch's name.
        seed: Replaces the learner's seeds for its players.
        num_areas: Replaces the learner's.
    """

    learner: LearnerEndpoint
    numbers: tuple[int, ...]
    players: PlayerPlan
    name: str = "worker"
    host: str = Field(default_factory=socket.gethostname)
    is_essential: bool = True
    has_stepped: bool = False
    device: str = "cpu"
    seed: int | None = None
    num_areas: int | None = None

    @property
    def patience_s(self) -> float:
        """How long it may be silent before it is replaced. It may be stepping a simulation."""
        return max(self.players.env.timeout_wait, _LEAST_PATIENCE_S)

    def split(self, workers: int) -> list[Self]:
        """Deal the players out.

        Args:
            workers: Among how many.
        """
        shares = (
            {"name": f"worker-{n}", "numbers": self.numbers[n::workers]} for n in range(workers)
        )
        return [self.model_copy(update=share) for share in shares]


class ClusterPlan(_Plan, frozen=True):
    """How to use a Ray cluster that is already running.

    Attributes:
        address: As for `ray.init`.
        cpus_per_env: What an actor reserves for each of its players.
        gpus_per_env: The same.
        is_shipped: Whether this is a submitted job, whose paths start in its package.
        executables: Shipped files that each node must make executable again.
    """

    address: str
    cpus_per_env: float = 1.0
    gpus_per_env: float = 0.0
    is_shipped: bool = False
    executables: tuple[str, ...] = ()


class PoolPlan(_Plan, frozen=True):
    """All the workers that a run starts itself. With neither kind of Ray, there is one.

    Attributes:
        work: Their jobs together.
        workers: How many share it, or None to go by the cluster's nodes.
        ray_folder: A private folder for an embedded Ray.
        cluster: Or else a cluster to join.
    """

    work: WorkerPlan
    workers: int | None = None
    ray_folder: Path | None = None
    cluster: ClusterPlan | None = None


class PoolStatus(_Plan, frozen=True):
    """What the pool's process tells the run, at least once a second.

    Attributes:
        started_on: Ray is up, and knows this machine by this address.
        notice: A line for the user.
        error: Why the pool is about to give up.
        has_stepped: Some player has.
    """

    started_on: str | None = None
    notice: Notice | None = None
    error: str | None = None
    has_stepped: bool = False
