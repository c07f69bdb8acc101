"""`corral pause`, `resume`, `checkpoint`, `stop`, `set` and `unset`: control a live run."""

from collections.abc import Mapping
from typing import Any

import click
import cloup

from corral.cli import target
from corral.cli.help_layout import examples
from trainer_service.core.output.logs import printable


@cloup.command(epilog=examples("corral pause results/first"))
@target.run_argument
@target.credential_options
def pause(run: str, **credentials: Any) -> None:
    """Pause every player of a live run.

    The players stay open, and `corral resume` lets them continue.
    """
    with target.connect(run, credentials) as client:
        client.pause()
    click.echo("Paused.")


@cloup.command(epilog=examples("corral resume results/first"))
@target.run_argument
@target.credential_options
def resume(run: str, **credentials: Any) -> None:
    """Continue a run that `corral pause` has paused.

    To continue a run that has ended, use `corral train --resume` instead.
    """
    with target.connect(run, credentials) as client:
        client.resume()
    click.echo("Resumed.")


@cloup.command(epilog=examples("corral checkpoint results/first"))
@target.run_argument
@target.credential_options
def checkpoint(run: str, **credentials: Any) -> None:
    """Save a live run's checkpoints and models now.

    Training continues afterwards.
    """
    with target.connect(run, credentials) as client:
        _print_steps("Saved", client.checkpoint())


@cloup.command(
    epilog=examples("corral stop results/first", "corral stop 10.0.0.5:7600 --token-file token")
)
@target.run_argument
@target.credential_options
def stop(run: str, **credentials: Any) -> None:
    """Save a live run and end it.

    You can continue the run later, with `corral train --resume`.
    """
    with target.connect(run, credentials) as client:
        _print_steps("Stopped", client.stop())


@cloup.command(
    "set",
    context_settings={"ignore_unknown_options": True},  # A value may be negative.
    epilog=examples(
        "corral set results/first gravity -4.5",
        "corral set results/first behaviors.Ball.max_steps 5e6",
    ),
)
@target.run_argument
@cloup.argument(
    "name",
    help="An environment parameter, or learning_rate, beta, epsilon or max_steps. To change a "
    "setting of only one behavior, write its path, as in behaviors.Ball.max_steps.",
)
@cloup.argument("value", type=float, help="The new value, which must be a number.")
@target.credential_options
def set_parameter(run: str, name: str, value: float, **credentials: Any) -> None:
    """Change an environment parameter or a setting of a live run.

    An environment parameter goes to every player, and keeps the new value until its next lesson.
    """
    with target.connect(run, credentials) as client:
        click.echo(printable(client.set(name, value)))


@cloup.command(epilog=examples("corral unset results/first gravity"))
@target.run_argument
@cloup.argument("name", help="The environment parameter or setting that `corral set` changed.")
@target.credential_options
def unset(run: str, name: str, **credentials: Any) -> None:
    """Undo a change that `corral set` made to a live run."""
    with target.connect(run, credentials) as client:
        click.echo(printable(client.unset(name)))


def _print_steps(verb: str, steps: Mapping[str, int]) -> None:
    if not steps:
        click.echo(f"{verb}.")
    for behavior, step in sorted(steps.items()):
        click.echo(printable(f"{verb} {behavior} at step {step:,}."))
