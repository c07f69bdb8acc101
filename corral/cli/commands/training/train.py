"""`corral train` and `corral learner`.

The commands import the runtime only when they run, so that `--help` is instant.
"""

from typing import Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.help_layout import examples


@click.command(
    cls=mlagents_flags.Command,
    params=[run_flags.CONFIG, *run_flags.flags_of("train")],
    short_help="Train a game's agents, as mlagents-learn does.",
    help="Train a game's agents with the settings in CONFIG, an ML-Agents YAML file. Without "
    "CONFIG, corral chooses the settings. Flags override the file, and the flags of "
    "mlagents-learn keep their meaning.",
    epilog=examples(
        "corral train --run-id first    # then press Play in the Unity Editor",
        "corral train config.yaml --env Builds/Game --num-envs 4 --no-graphics",
        "corral train --run-id first --resume",
    ),
)
@click.pass_context
def train(context: click.Context, /, **values: Any) -> None:
    from corral.cli.foreground import train_in_terminal

    request = run_flags.read_request(**values)
    # `corral.__main__` puts the user's original environment variables in `context.obj`.
    stop = train_in_terminal(request, environ=context.obj)
    context.exit(stop.exit_code)


@click.command(
    cls=mlagents_flags.Command,
    params=[run_flags.CONFIG, *run_flags.flags_of("learner")],
    short_help="Run the learner alone, for workers to join.",
    help="Train with the settings in CONFIG, on the experience that `corral worker` sends. "
    "Workers may join and leave at any time. To let in workers from other machines, give "
    "--listen 0.0.0.0:7600.",
    epilog=examples(
        "corral learner config.yaml --run-id first",
        "corral learner config.yaml --listen 0.0.0.0:7600 --token-file token.txt",
    ),
)
@click.pass_context
def learner(context: click.Context, /, **values: Any) -> None:
    from corral.cli.foreground import train_in_terminal

    request = run_flags.read_request(**values)
    stop = train_in_terminal(request, environ=None)
    context.exit(stop.exit_code)
