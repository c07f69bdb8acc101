"""What `corral worker` does: wait for a learner, and run players for it."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from corral.cli.display.logs import printing_in_background
from corral.client import Client, NoAnswerError, worker_endpoint
from corral.runtime.playing import log_notice
from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tokens import without_token
from workers.envs.registry import is_build, kind_of
from workers.plan import PlayerPlan, WorkerPlan
from workers.worker import Worker

log = logging.getLogger(__name__)

_RETRY_S = 0.5


def plan_players(settings: RunSettings, environ: Mapping[str, str]) -> PlayerPlan:
    """Raise `CorralError` for players that cannot start, before the learner is called."""
    env = settings.env_settings
    if env.num_envs == "auto":
        raise CorralError(
            "A worker needs a number for --num-envs. Only `corral train` can choose the number."
        )
    players = PlayerPlan.of(settings, Path(), Path.cwd(), without_token(environ))
    kind_of(env.env_path).check(players)
    return players


def join_run(
    client: Client,
    players: PlayerPlan,
    *,
    device: str,
    log_dir: Path | None,
    overrides_num_areas: bool,
) -> int:
    """Run players until the run ends or until a signal, and return the command's exit code.

    Args:
        log_dir: The folder for a build's logs. None makes a temporary folder.
        overrides_num_areas: Whether the players use this worker's `num_areas`, not the run's.
    """
    with catch_signals() as stop, printing_in_background(stop):
        endpoint = _wait_for_run(client, stop)
        if endpoint is None:
            return stop.exit_code
        env = players.env
        logs = _make_log_folder(log_dir, players)
        plan = WorkerPlan(
            learner=endpoint,
            numbers=env.player_numbers,
            players=players.model_copy(update={"logs": logs}),
            name=f"{socket.gethostname()}-{os.getpid()}",
            is_essential=False,
            device=device,
            seed=None if env.seed == -1 else env.seed,
            num_areas=env.num_areas if overrides_num_areas else None,
        )
        outcome = Worker(plan, lambda: stop.received is not None, log_notice).run()
        if outcome.error:
            raise CorralError(outcome.error)
        if stop.received:
            log.info("Left the run.")
        else:
            log.info("The run has ended, or removed this worker.")
    return stop.exit_code


def _wait_for_run(client: Client, stop: StopRequest) -> LearnerEndpoint | None:
    """Wait until the learner answers, since a scheduler may start the workers first."""
    has_warned = False
    while stop.received is None:
        try:
            endpoint = worker_endpoint(client)
            log.info("Joining the run %r.", client.stats().run_id)
        except NoAnswerError as error:
            if not has_warned:
                log.warning("%s Trying again until it answers.", error)
            has_warned = True
            time.sleep(_RETRY_S)
        else:
            return endpoint
    return None


def _make_log_folder(log_dir: Path | None, players: PlayerPlan) -> Path:
    if not is_build(players.env.env_path):
        return Path()
    try:
        folder = log_dir or Path(tempfile.mkdtemp(prefix="corral-logs-"))
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CorralError(f"Cannot write to {error.filename}: {error.strerror}.") from None
    log.info("The players' logs are in %s.", folder)
    return folder.absolute()
