"""The wiring of a training run: a folder, a port, a pool of workers and a learner."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from corral.signals import StopRequest
from corral.sizing import Sizes, choose_sizes, usable_cores
from corral.terminal import Terminal
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import RunStats
from trainer_service.learner.run_folder import RunFolder, write_atomically
from trainer_service.server.port import listening
from trainer_service.transport.endpoints import LOOPBACK, Address
from workers.envs.registry import kind_of
from workers.local_pool import LocalPool
from workers.plan import PlayerPlan, WorkerPlan

if TYPE_CHECKING:
    import grpc

    from trainer_service.learner.learner import Learner

log = logging.getLogger(__name__)

DEFAULT_ADDRESS = Address(LOOPBACK, 7600)
_REFRESH_S = 0.2


@dataclass(frozen=True)
class Job:
    """What the user asked for.

    Attributes:
        settings: All that ML-Agents would also understand.
        environ: The environment variables for the players.
        listen: The learner's address, or None for the default port or else any free one.
        num_workers: None to go by the cores, or 0 for one worker without Ray.
        lockstep: Whether workers stand still during updates.
    """

    settings: RunSettings
    environ: Mapping[str, str]
    listen: Address | None = None
    num_workers: int | None = None
    lockstep: bool = False


def run_job(job: Job, terminal: Terminal, stop: StopRequest) -> RunStats:
    """Train until every behaviour has finished or a stop is requested, then save and clean up.

    Args:
        job: What to train, and how.
        terminal: Shows the progress.
        stop: Looked at several times a second.

    Returns:
        The run as it ended.

    Raises:
        CorralError: It could not start or go on. What had been learned is saved.
    """
    settings, options = job.settings, job.settings.checkpoint_settings
    folder = RunFolder(options.results_dir, options.run_id)
    players = _plan_players(job, folder)
    sizes = choose_sizes(usable_cores(), settings.env_settings.num_envs, job.num_workers)
    _check_before_starting(job, players, folder)

    with ExitStack() as stack:
        port = listening(job.listen or DEFAULT_ADDRESS, or_any_port=job.listen is None)
        server, address = stack.enter_context(port)
        stack.enter_context(folder.claim(options))
        plans = [WorkerPlan(learner=address, numbers=n, players=players) for n in sizes.players]
        pool = LocalPool(plans, folder.logs / "workers.log", use_ray=sizes.use_ray)
        stack.enter_context(closing(pool))

        learner = _start_learner(job, sizes, server, terminal)
        with closing(learner):
            log.info("Results: %s. Seed: %d.", folder.path, settings.env_settings.seed)
            _publish_address(folder, address)
            with terminal.progress():
                _watch(learner, pool, terminal, stop)
        (folder.logs / "address").unlink(missing_ok=True)
    if learner.error is not None:
        raise learner.error
    return learner.stats()


def _plan_players(job: Job, folder: RunFolder) -> PlayerPlan:
    env = job.settings.env_settings
    if env.env_path is not None and env.env_path.startswith("~"):
        # Here, because workers on Ray have another home.
        env = env.model_copy(update={"env_path": os.path.expanduser(env.env_path)})  # noqa: PTH111
    return PlayerPlan(
        env=env,
        no_graphics=job.settings.engine_settings.no_graphics,
        no_graphics_monitor=job.settings.engine_settings.no_graphics_monitor,
        logs=folder.logs.absolute(),
        working_dir=Path.cwd(),
        environ=dict(job.environ),
    )


def _check_before_starting(job: Job, players: PlayerPlan, folder: RunFolder) -> None:
    """Find what mistakes can be found now, before Ray and the players take seconds to start."""
    settings, options = job.settings, job.settings.checkpoint_settings
    kind_of(players.env.env_path).check(players)
    if options.initial_run is not None and not options.initial_run.is_dir():
        raise CorralError(f"There is no run to initialize from in {options.initial_run}.")
    behaviors = filter(None, (settings.default_settings, *settings.behaviors.values()))
    for source in filter(None, (options.initial_run, *(each.init_path for each in behaviors))):
        if not options.resume and source.expanduser().resolve().is_relative_to(
            folder.path.resolve()
        ):
            raise CorralError(
                f"The run would start from {source}, which is part of this very run. "
                "Choose another --run-id."
            )
    if job.listen is not None and not job.listen.is_loopback:
        log.warning("Anyone who can reach %s can read this run's policy and feed it.", job.listen)


def _start_learner(job: Job, sizes: Sizes, server: "grpc.Server", terminal: Terminal) -> "Learner":
    # These take seconds to import, which Ray is using to start.
    import torch

    from trainer_service.learner.device import choose_device
    from trainer_service.learner.learner import Learner
    from trainer_service.server.services import serve

    torch.set_num_threads(sizes.learner_threads)
    device = choose_device(job.settings.torch_settings.device)
    log.info(
        "Cores: %d. Learner: %s, %d torch thread(s). Workers: %d%s, for %d player(s).",
        sizes.cores,
        device,
        sizes.learner_threads,
        len(sizes.players),
        " on Ray" if sizes.use_ray else " without Ray",
        job.settings.env_settings.num_envs,
    )
    learner = Learner(job.settings, device, lockstep=job.lockstep, writers=[terminal])
    serve(server, learner)
    return learner


def _publish_address(folder: RunFolder, address: Address) -> None:
    write_atomically(folder.logs / "address", f"{address.dialable}\n".encode())
    log.info("Listening on %s. Try: corral stats %s", address, address.dialable)


def _watch(learner: "Learner", pool: LocalPool, terminal: Terminal, stop: StopRequest) -> None:
    while not learner.is_over.wait(_REFRESH_S):
        if stop.received is not None:
            log.info("Received %s. Saving, then stopping.", stop.received.name)
            return
        # A worker that leaves in good order ends the run first, with a better reason.
        if (failure := pool.failure()) is not None and not learner.is_over.is_set():
            learner.fail(failure)
        terminal.show(learner.stats())
