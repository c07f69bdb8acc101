"""Settings that a worker gets on its own machine. The learner never chooses what is executed."""

import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from trainer_service.config.run import EnvSettings, RunSettings
from trainer_service.core import plugins
from trainer_service.core.protocol import Notice
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tokens import without_token

STARTUP_HANG_MESSAGE = (
    "A worker has hung before its first step. If its environment is only slow to load, raise "
    "--timeout-wait."
)
_MIN_HEARTBEAT_TIMEOUT_S = 15.0


class _Plan(BaseModel, frozen=True):
    """Serialised by the standard `json`, which unlike pydantic keeps bytes that are not UTF-8."""

    def to_json(self) -> str:
        return json.dumps(self.model_dump(), default=str)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))


class PlayerPlan(_Plan, frozen=True):
    """How to start players.

    Attributes:
        env: The simulation, its ports and its timeouts.
        no_graphics: Start every player without a window.
        no_graphics_monitor: Start every player but number 0 without a window.
        logs: The absolute folder for the players' logs.
        working_dir: The user's working folder, against which relative paths are resolved.
        environ: The user's environment variables, without those that are set for Ray.
        plugins: Each `module:Class` that the user has named on this machine.
    """

    env: EnvSettings
    no_graphics: bool = False
    no_graphics_monitor: bool = False
    logs: Path
    working_dir: Path
    environ: dict[str, str] = Field(repr=False)
    plugins: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, settings: RunSettings, logs: Path, working_dir: Path, environ: Mapping[str, str]
    ) -> Self:
        """Plan the players of some settings. Players never get the run's token."""
        return cls(
            env=settings.env_settings,
            no_graphics=settings.engine_settings.no_graphics,
            no_graphics_monitor=settings.engine_settings.no_graphics_monitor,
            logs=logs,
            working_dir=working_dir,
            environ=without_token(environ),
            plugins=tuple(plugins.trusted()),
        )

    def is_headless(self, number: int) -> bool:
        return self.no_graphics or (self.no_graphics_monitor and number != 0)


class PlayerHistory(_Plan, frozen=True):
    """What a worker reports in each heartbeat, so that a replacement worker can carry on.

    Attributes:
        has_stepped: Whether any player has stepped, so that the players are known to work.
        restart_times_s: The restarts that count against the limits, by player number.
    """

    has_stepped: bool = False
    restart_times_s: dict[int, tuple[float, ...]] = Field(default_factory=dict)

    def merged_with(self, newer: "PlayerHistory") -> "PlayerHistory":
        return PlayerHistory(
            has_stepped=self.has_stepped or newer.has_stepped,
            restart_times_s=self.restart_times_s | newer.restart_times_s,
        )


def worker_name(first_player: int) -> str:
    return f"worker-{first_player}"


class WorkerPlan(_Plan, frozen=True):
    """One worker's job.

    Attributes:
        numbers: The players' numbers, which choose their ports and name their logs.
        name: The worker's name, for display.
        host: The worker's machine, for display.
        is_essential: Whether the run ends when the worker fails or its Editor leaves Play mode.
        history: From the workers that this one replaces.
        device: The torch device for inference.
        seed: Overrides the seeds that the learner gives to the players.
        num_areas: Overrides the learner's number of training areas.
    """

    learner: LearnerEndpoint
    numbers: tuple[int, ...]
    players: PlayerPlan
    name: str = "worker"
    host: str = Field(default_factory=socket.gethostname)
    is_essential: bool = True
    history: PlayerHistory = PlayerHistory()
    device: str = "cpu"
    seed: int | None = None
    num_areas: int | None = None

    @property
    def heartbeat_timeout_s(self) -> float:
        """How long the worker may be silent before it is replaced.

        A worker sends no heartbeat during a step of an embedded simulation, so this follows
        `--timeout-wait`.
        """
        return max(self.players.env.timeout_wait, _MIN_HEARTBEAT_TIMEOUT_S)

    def split(self, workers: int) -> list[Self]:
        """Divide the players among several workers, round-robin."""
        shares = [self.numbers[first::workers] for first in range(workers)]
        return [
            self.model_copy(update={"name": worker_name(numbers[0]), "numbers": numbers})
            for numbers in shares
        ]


class ClusterPlan(_Plan, frozen=True):
    """How to use a Ray cluster that is already running.

    Attributes:
        address: The address for `ray.init`.
        cpus_per_env: CPUs that an actor reserves for each of its players.
        gpus_per_env: GPUs that an actor reserves for each of its players.
        is_shipped: Whether this is a submitted job, whose paths are relative to the job's package.
        executables: Shipped files that each node must make executable again.
    """

    address: str
    cpus_per_env: float = 1.0
    gpus_per_env: float = 0.0
    is_shipped: bool = False
    executables: tuple[str, ...] = ()


class PoolPlan(_Plan, frozen=True):
    """The workers that a run starts itself.

    With neither `ray_folder` nor `cluster`, a single worker runs without Ray.

    Attributes:
        work: The combined job of all the workers.
        workers: The number of workers, or None to choose it from the cluster's nodes.
        ray_folder: A private folder for an embedded Ray.
        cluster: A running cluster to join instead.
    """

    work: WorkerPlan
    workers: int | None = None
    ray_folder: Path | None = None
    cluster: ClusterPlan | None = None

    @property
    def uses_ray(self) -> bool:
        return self.ray_folder is not None or self.cluster is not None


class PoolStatus(_Plan, frozen=True):
    """A message from the host process to `Pool`, sent at least once a second.

    Attributes:
        started_on: This machine's address as Ray knows it, sent when Ray has started.
        notice: A line for the user.
        error: Why the host process is about to exit.
    """

    started_on: str | None = None
    notice: Notice | None = None
    error: str | None = None
    history: PlayerHistory = PlayerHistory()
