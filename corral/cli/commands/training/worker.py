"""`corral worker`: connect this machine's players to a running learner."""

from pathlib import Path
from typing import Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags, target
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples, groups_first
from trainer_service.core.errors import CorralError


@groups_first("Joining a run")
@click.command(
    cls=mlagents_flags.Command,
    params=run_flags.flags_of("worker"),
    epilog=examples(
        "corral worker --learner 10.0.0.5:7600 --token-file token --env Builds/Game",
        "corral worker --learner 127.0.0.1:7600 --env builtin:ball --num-envs 4",
    ),
)
@cloup.option_group(
    "Joining a run",
    cloup.option(
        "--learner", required=True, metavar="HOST:PORT", help="Join the learner at this address."
    ),
    cloup.option(
        "--log-dir",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="PATH",
        help="Write the players' logs in this folder.  [default: a new temporary folder]",
    ),
)
@target.credential_options
@click.pass_context
def worker(context: click.Context, /, learner: str, log_dir: Path | None, **values: Any) -> None:
    """Connect this machine's players to a running learner.

    The worker stays until the run ends, or until Ctrl-C.

    Without --env, the worker waits for players that you start yourself, such as the Editor. It
    listens on --num-envs ports, starting at --base-port or else at the Editor's port.
    """
    from corral.cli.actions.joining import join_run, plan_players
    from corral.runtime.options.values import overrides
    from trainer_service.config.loading import load_configuration

    show_logs(debug=values["debug"])
    if not all(each.startswith("env_settings.") for each in values["assignments"]):
        raise CorralError(
            "A worker can only --set env_settings. Give the other settings to the learner."
        )
    flags = overrides(values)
    settings = load_configuration(
        None, flags, assignments=values["assignments"], is_users_own=True
    ).settings
    # `corral.__main__` puts the user's original environment variables in `context.obj`.
    players = plan_players(settings, context.obj)
    with target.connect(learner, values) as client:
        exit_code = join_run(
            client,
            players,
            device=values["worker_device"] or "cpu",
            log_dir=log_dir,
            overrides_num_areas=values["num_areas"] is not None,
        )
    context.exit(exit_code)
