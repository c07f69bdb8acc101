"""`corral worker`: connect this machine's players to a running learner."""

import logging
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from corral.cli import mlagents_flags, run_flags, target
from corral.cli.display.logs import printing_in_background, show_logs
from corral.client import Client, NoAnswerError, worker_endpoint
from corral.runtime import setting_flags
from corral.runtime.playing import log_notice
from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.loading import load_configuration
from trainer_service.core.errors import CorralError
from trainer_service.transport.endpoints import LearnerEndpoint
from trainer_service.transport.tokens import without_token
from workers.envs.registry import is_build, kind_of
from workers.plan import PlayerPlan, WorkerPlan

log = logging.getLogger(__name__)

_RETRY_S = 0.5


@click.command(
    cls=mlagents_flags.Command,
    params=[
        click.Option(["--learner"], required=True, metavar="HOST:PORT", help="The run to join."),
        *mlagents_flags.options(lambda name: name in mlagents_flags.PLAYER_FLAGS),
        run_flags.WORKER_DEVICE,
        run_flags.SET,
        *target.CREDENTIALS,
        run_flags.DEBUG,
    ],
    short_help="Connect this machine's players to a running learner.",
    help="Run players for a learner, until its run ends or until Ctrl-C. Without --env, wait for "
    "players that someone else starts, on --num-envs ports from --base-port or from the Editor's.",
)
@click.option(
    "--log-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="PATH",
    help="For the players' logs.  [default: a new temporary folder]",
)
@click.pass_context
def worker(context: click.Context, /, learner: str, log_dir: Path | None, **values: Any) -> None:
    """Run players for a learner. `context.obj` holds the user's environment variables."""
    from workers.worker import Worker  # Deferred, since it imports ONNX Runtime.

    show_logs(debug=values["debug"])
    if not all(each.startswith("env_settings.") for each in values["assignments"]):
        raise CorralError("A worker can only --set env_settings. The rest is the learner's.")
    flags = setting_flags.overrides(values)
    settings = load_configuration(
        None, flags, assignments=values["assignments"], is_users_own=True
    ).settings
    if (env := settings.env_settings).num_envs == "auto":
        raise CorralError("A worker needs a number for --num-envs. Only a run can choose its own.")
    players = PlayerPlan.of(settings, Path(), Path.cwd(), without_token(context.obj))
    kind_of(env.env_path).check(players)
    with (
        target.connect(learner, values) as client,
        catch_signals() as stop,
        printing_in_background(stop),
    ):
        if endpoint := _wait_for_run(client, stop):
            plan = WorkerPlan(
                learner=endpoint,
                numbers=env.player_numbers,
                players=players.model_copy(update={"logs": _make_log_folder(log_dir, players)}),
                name=f"{socket.gethostname()}-{os.getpid()}",
                is_essential=False,
                device=values["worker_device"] or "cpu",
                seed=None if env.seed == -1 else env.seed,
                num_areas=values["num_areas"] and env.num_areas,
            )
            if error := Worker(plan, lambda: stop.received is not None, log_notice).run().error:
                raise CorralError(error)
            log.info(
                "Left the run." if stop.received else "The run has ended, or removed this worker."
            )
    context.exit(stop.exit_code)


def _wait_for_run(client: Client, stop: StopRequest) -> LearnerEndpoint | None:
    """Wait until the learner answers, since a scheduler may start its workers first."""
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
