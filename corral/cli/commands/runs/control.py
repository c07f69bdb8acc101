"""`corral pause`, `resume`, `checkpoint`, `stop`, `set` and `unset`: control a live run."""

from collections.abc import Mapping
from typing import Any

import click

from corral.cli import target
from trainer_service.core.output.logs import printable


@click.command(
    params=target.parameters(), help=f"Hold every player of a run still. {target.RUN_HELP}"
)
def pause(run: str, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        client.pause()
    click.echo("Paused.")


@click.command(params=target.parameters(), help=f"Let a paused run go on. {target.RUN_HELP}")
def resume(run: str, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        client.resume()
    click.echo("Resumed.")


@click.command(params=target.parameters(), help=f"Save a run now. {target.RUN_HELP}")
def checkpoint(run: str, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        _print_steps("Saved", client.checkpoint())


@click.command(params=target.parameters(), help=f"Save a run and end it. {target.RUN_HELP}")
def stop(run: str, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        _print_steps("Stopped", client.stop())


@click.command(
    "set",
    params=target.parameters(),
    context_settings={"ignore_unknown_options": True},  # A value may be negative.
    short_help="Change an environment parameter or a setting in a live run.",
    help="Give every player the environment parameter NAME, or change learning_rate, beta, epsilon "
    f"or max_steps. For one behavior, write behaviors.BEHAVIOR.max_steps. {target.RUN_HELP}",
)
@click.argument("name")
@click.argument("value", type=float)
def set_parameter(run: str, name: str, value: float, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        click.echo(printable(client.set(name, value)))


@click.command(params=target.parameters(), help=f"Undo `corral set` of NAME. {target.RUN_HELP}")
@click.argument("name")
def unset(run: str, name: str, **credentials: Any) -> None:
    with target.connect(run, credentials) as client:
        click.echo(printable(client.unset(name)))


def _print_steps(verb: str, steps: Mapping[str, int]) -> None:
    lines = [f"{verb} {name} at step {step:,}." for name, step in sorted(steps.items())]
    click.echo(printable("\n".join(lines) or f"{verb}."))
