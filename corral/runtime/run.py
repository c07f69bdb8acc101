"""The wiring of a training run: a folder, a port, a pool of workers and a learner."""

import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from corral.runtime.listeners import Listeners, open_listeners
from corral.runtime.preflight import check_sources, make_export_folder
from corral.runtime.run_log import logging_to
from corral.runtime.scaling import PlayerScaler
from corral.runtime.signals import StopRequest
from corral.runtime.sizing import (
    Sizes,
    choose_sizes,
    players_that_fit,
    size_standalone_learner,
    usable_cores,
)
from corral.runtime.spec import RunSpec, WorkerOptions
from trainer_service.config.run import RunSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.restore.start import RunStart, resolve_start
from trainer_service.runs.run_folder import RunFolder
from trainer_service.stats.writer import PluginWriter, StatsWriter
from trainer_service.transport.address import LOOPBACK
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tls import GENERATED_HOST
from workers.envs.registry import is_unity, kind_of
from workers.plan import PlayerPlan, PoolPlan, WorkerPlan
from workers.pool import quiet_ray
from workers.pool.pool import Pool

if TYPE_CHECKING:
    from trainer_service.learner.learner import Learner

log = logging.getLogger(__name__)

LISTENING = "The learner is at "
"""Begins the line from which `corral submit` learns the address."""

AttachEditor = Callable[["Learner", LearnerEndpoint], AbstractContextManager[None]]

_REFRESH_S = 0.2
_POOL_START_S = 15.0


def run_training(
    spec: RunSpec,
    stop: StopRequest,
    writers: Sequence[StatsWriter] = (),
    show: Callable[[RunStats], None] = lambda _stats: None,
    attach_editor: AttachEditor | None = None,
) -> RunStats:
    """Train until every behaviour has finished or a stop is requested, then save and clean up.

    Args:
        writers: Get each summary on the coordinator thread, and so must never block.
        show: Gets the run's stats several times a second, with the summaries since the last.
        attach_editor: Takes the place of the run's own workers.

    Raises:
        CorralError: The run could not start or go on. What had been learned is saved.
    """
    settings = spec.settings
    checkpoints = settings.checkpoint_settings
    workers = spec.workers
    folder = RunFolder(checkpoints.results_dir, checkpoints.run_id)
    sizes = size_standalone_learner(usable_cores())
    # Look for mistakes now, before Ray and the players take seconds to start.
    if workers is not None and not spec.on_cluster:
        sizes = choose_sizes(sizes.cores, settings.env_settings.num_envs, workers.num_workers)
        if attach_editor is None:
            kind_of(settings.env_settings.env_path).check(plan_players(settings, workers, folder))
    check_sources(settings, folder)
    if spec.export_to:
        make_export_folder(spec.export_to)
    has_unity_players = workers is not None and is_unity(settings.env_settings.env_path)
    if settings.env_settings.side_channels and not has_unity_players:
        log.warning("side_channels has no effect here: it is for the workers of Unity players.")
    for name in settings.stats_writers:
        plugins.STATS_WRITERS.load(name)

    with folder.claim(checkpoints), logging_to(folder.learner_log):
        start = resolve_start(folder, settings, spec.resume_from, spec.given_keys)
        start = replace(start, observed=spec.observed)
        learner = _train(spec, start, folder, sizes, stop, writers, show, attach_editor)
        if learner.outcome.error is not None:
            raise learner.outcome.error
    return learner.final_stats()


def _train(
    spec: RunSpec,
    start: RunStart,
    folder: RunFolder,
    sizes: Sizes,
    stop: StopRequest,
    writers: Sequence[StatsWriter],
    show: Callable[[RunStats], None],
    attach_editor: AttachEditor | None,
) -> "Learner":
    """Run to the end, and return the learner once it is closed."""
    settings = spec.settings
    checkpoints = settings.checkpoint_settings
    workers = spec.workers
    with ExitStack() as stack:
        listeners = stack.enter_context(open_listeners(spec, folder))
        pool = None
        scaler = None
        if workers is not None and attach_editor is None:
            players = plan_players(settings, workers, folder)
            plan = _plan_pool(players, workers, listeners.endpoint, sizes)
            pool = stack.enter_context(closing(Pool(plan, folder.logs / "workers.log")))
            if settings.env_settings.num_envs == "auto":
                scaler = stack.enter_context(closing(_make_scaler(plan, folder, sizes.cores)))
        # Inference in a resumed run would mix its statistics into the run's curves.
        if not (checkpoints.inference and checkpoints.resume):
            for name, plugin_options in settings.stats_writers.items():
                writer = PluginWriter(
                    name, folder.path, plugin_options, lambda: bool(stop.received)
                )
                writers = [*writers, stack.enter_context(closing(writer))]
        learner = _start_learner(stack, spec, start, folder, sizes, listeners, writers, stop)
        log.info("Results: %s. Seed: %d.", folder.path, settings.env_settings.seed)
        if attach_editor is not None:
            stack.enter_context(attach_editor(learner, listeners.endpoint))

        is_published = False
        cursor = 0
        while not learner.outcome.is_over.wait(_REFRESH_S if is_published else 0.01):
            node = pool.node_address if pool and spec.on_cluster else None
            if not is_published and (node or not spec.on_cluster):
                _publish_address(folder, listeners.endpoint, node)
                is_published = True
            if stop.received is not None:
                action = "Stopping" if checkpoints.inference else "Saving, then stopping"
                log.info("Received %s. %s.", stop.received.name, action)
                learner.outcome.end("signal")
                break
            if pool is not None:
                _check_pool(pool, learner)
            show(stats := learner.stats(cursor))
            cursor = stats.cursor
            if scaler is not None:
                _scale_players(scaler, learner, stats)
    return learner


def _scale_players(scaler: PlayerScaler, learner: "Learner", stats: RunStats) -> None:
    """Let the scaler add or dismiss workers, and do not report a dismissed worker as lost."""
    scaler.check(stats, learner.list_workers)
    for trouble in stats.troubles:
        if trouble.has_left and scaler.has_dismissed(trouble.worker):
            with suppress(CorralError):  # The user may just have removed the worker.
                learner.remove_worker(trouble.worker)


def plan_players(settings: RunSettings, workers: WorkerOptions, folder: RunFolder) -> PlayerPlan:
    env = settings.env_settings
    if env.env_path is None:
        env = env.model_copy(update={"base_port": None})  # ML-Agents' files always give one.
    elif workers.cluster is None:
        # `~` is expanded now, because workers on an embedded Ray have another home folder.
        env = env.model_copy(update={"env_path": os.path.expanduser(env.env_path)})  # noqa: PTH111
    plan = PlayerPlan.of(settings, folder.logs.absolute(), Path.cwd(), workers.environ)
    return plan.model_copy(update={"env": env})


def _plan_pool(
    players: PlayerPlan, workers: WorkerOptions, learner: LearnerEndpoint, sizes: Sizes
) -> PoolPlan:
    work = WorkerPlan(
        learner=learner,
        numbers=players.env.player_numbers,
        players=players,
        is_essential=workers.cluster is None,
        device=workers.device,
    )
    if workers.cluster is not None:
        return PoolPlan(work=work, workers=workers.num_workers, cluster=workers.cluster)
    ray_folder = None if workers.num_workers == 0 else quiet_ray.make_folder()
    return PoolPlan(work=work, workers=sizes.workers, ray_folder=ray_folder)


def _make_scaler(first: PoolPlan, folder: RunFolder, cores: int) -> PlayerScaler:
    timeout_s = first.work.heartbeat_timeout_s + _POOL_START_S
    fit = (lambda _running: math.inf) if first.cluster else players_that_fit
    return PlayerScaler(partial(_add_pools, first, folder, cores), fit, timeout_s)


def _add_pools(first: PoolPlan, folder: RunFolder, cores: int, numbers: range) -> list[Pool]:
    """Start more players on the run's cluster, or else here without Ray, which starts sooner."""
    work = first.work.model_copy(update={"numbers": tuple(numbers), "is_essential": False})
    workers = 1 if first.cluster else choose_sizes(cores // 2, len(numbers), None).workers
    return [
        Pool(PoolPlan(work=each, cluster=first.cluster), folder.logs / f"{each.name}.log")
        for each in work.split(workers)
    ]


def _start_learner(
    stack: ExitStack,
    spec: RunSpec,
    start: RunStart,
    folder: RunFolder,
    sizes: Sizes,
    listeners: Listeners,
    writers: Sequence[StatsWriter],
    stop: StopRequest,
) -> "Learner":
    # These imports take seconds, during which Ray starts.
    import torch

    from trainer_service.compute.device import gpu_options, keep_freed_memory, usable_devices
    from trainer_service.learner.learner import Learner
    from trainer_service.policy.export.unity import check_exporter
    from trainer_service.server.services import serve

    torch_settings = spec.settings.torch_settings
    stack.callback(torch.set_num_threads, torch.get_num_threads())  # for `corral.train`'s caller
    torch.set_num_threads(sizes.learner_threads)
    keep_freed_memory()
    devices = usable_devices(torch_settings.device or spec.default_device)
    if devices[0].type == "cuda":
        stack.enter_context(
            gpu_options(devices[0], tf32=torch_settings.tf32, is_repeatable=spec.lockstep)
        )
    check_exporter()
    device_names = " or ".join(map(str, devices))
    log.info(
        "Cores: %d. Learner: %s, %d torch thread(s). %s",
        sizes.cores,
        device_names,
        sizes.learner_threads,
        _describe_workers(spec, sizes),
    )
    learner = Learner(
        start,
        folder,
        devices,
        lockstep=spec.lockstep,
        writers=writers,
        export_to=spec.export_to,
        stays_open=spec.stay_open,
        command=spec.command,
    )
    # SIGTERM is how schedulers pre-empt a job, which they then start again.
    stack.callback(lambda: learner.close(will_return=stop.received == signal.SIGTERM))
    serve(listeners.server, learner, listeners.metrics)
    return learner


def _describe_workers(spec: RunSpec, sizes: Sizes) -> str:
    if spec.workers is None:
        return "Workers: those that join."
    if spec.on_cluster:
        where = "on the cluster"
    elif spec.workers.num_workers == 0:
        where = f"{sizes.workers} without Ray"
    else:
        where = f"{sizes.workers} on Ray"
    players = spec.settings.env_settings.num_envs
    if players == "auto":
        return f"Workers: {where}, for 1 player at first."
    return f"Workers: {where}, for {players} player(s)."


def _publish_address(folder: RunFolder, endpoint: LearnerEndpoint, node: str | None) -> None:
    """Write and log the learner's address. On a cluster, `node` is this machine's Ray address."""
    try:
        _write_address(folder, endpoint, node)
    except OSError as error:
        log.warning("Cannot write the learner's address to %s: %s.", folder.logs, error.strerror)
    address = endpoint.address
    if address.is_wildcard:
        address = address.with_host(node or socket.gethostname())
    flags = ""
    if endpoint.tls_ca is None and not endpoint.address.is_loopback:
        flags = " --plaintext"
    if endpoint.tls_ca is not None and endpoint.tls_name != GENERATED_HOST:
        flags = f" --tls-ca CA.pem --tls-name {endpoint.tls_name}"
    log.info("%s%s. Try: corral watch %s%s", LISTENING, address, command_line([address]), flags)


def _write_address(folder: RunFolder, endpoint: LearnerEndpoint, node: str | None) -> None:
    address = (
        endpoint.address.with_host(node or LOOPBACK)
        if endpoint.address.is_wildcard
        else endpoint.address
    )
    folder.publish_address(str(address), address.port, endpoint.tls_ca)


def _check_pool(pool: Pool, learner: "Learner") -> None:
    try:
        pool.check()
    except CorralError as failure:
        learner.stats()  # This waits for a worker's last message, which gives a better reason.
        if not learner.outcome.is_over.is_set():
            learner.outcome.fail(failure)
