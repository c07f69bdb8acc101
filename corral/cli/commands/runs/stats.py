"""`corral stats`, `corral diagnose` and `corral workers`: print a run's statistics."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
import cloup

from corral.cli import target
from corral.cli.help_layout import examples
from trainer_service.core.output.logs import printable

if TYPE_CHECKING:
    from trainer_service.core.stats.run_stats import RunStats

_json_option = cloup.option(
    "--json", "as_json", is_flag=True, help="Print one line of JSON instead of text."
)


@cloup.command(
    epilog=examples("corral stats results/first", "corral stats 127.0.0.1:7600 --json --cursor 0")
)
@target.run_argument
@cloup.option_group(
    "Output",
    _json_option,
    cloup.option(
        "--cursor",
        type=click.IntRange(0, 2**63),
        metavar="N",
        help="With --json, add a live run's summaries since this cursor. Give 0 for all "
        "summaries, and next time the cursor from the JSON.",
    ),
)
@target.credential_options
def stats(run: str, as_json: bool, cursor: int | None, **credentials: Any) -> None:
    """Show how a run is doing, or how it ended.

    The report has each behavior's step, speed, score and losses, and what limits the run's speed.
    """
    from corral.cli.display.reports import describe_run

    run_stats = _fetch_stats(run, credentials, cursor)
    if as_json:
        click.echo(json.dumps(asdict(run_stats)))
    else:
        click.echo(printable(describe_run(run_stats)))


@cloup.command(epilog=examples("corral diagnose results/first"))
@target.run_argument
@target.credential_options
def diagnose(run: str, **credentials: Any) -> None:
    """Say why a run's agents do not learn.

    The report names the likely causes and their cures, and shows what the agents observe and do.
    The run may be live or finished.
    """
    from corral.cli.display.diagnosis import describe_diagnosis

    run_stats = _fetch_stats(run, credentials)
    click.echo(printable(describe_diagnosis(run_stats)))


@cloup.command(
    epilog=examples(
        "corral workers results/first", "corral workers results/first --log lab-7-4120 0"
    )
)
@target.run_argument
@cloup.option_group(
    "Workers",
    _json_option,
    cloup.option(
        "--log",
        type=(str, click.IntRange(0, 65535)),
        metavar="NAME PLAYER",
        help="Show the end of a player's logs instead of the list. Give the worker's name and "
        "the player's number.",
    ),
    cloup.option("--remove", metavar="NAME", help="Make the worker of this name leave the run."),
)
@target.credential_options
def workers(
    run: str, as_json: bool, remove: str | None, log: tuple[str, int] | None, **credentials: Any
) -> None:
    """List a live run's workers and their players."""
    if log is not None:
        worker, player = log
        _print_player_log(run, credentials, worker, player)
    elif remove is not None:
        with target.connect(run, credentials) as client:
            client.remove_worker(remove)
        click.echo(printable(f"Removed {remove}."), err=as_json)
    else:
        _print_workers(run, credentials, as_json=as_json)


def _print_workers(run: str, credentials: Mapping[str, Any], *, as_json: bool) -> None:
    from corral.cli.display.reports import describe_workers

    with target.connect(run, credentials) as client:
        connected = client.workers()
        troubles = client.stats().troubles
    if as_json:
        click.echo(json.dumps([asdict(worker) for worker in connected]))
    else:
        click.echo(printable(describe_workers(connected)))
    for trouble in troubles:
        click.echo(printable(trouble.describe()), err=as_json)


def _print_player_log(run: str, credentials: Mapping[str, Any], worker: str, player: int) -> None:
    from workers.envs.log_file import read_player_logs

    if ended := target.find_ended_run(run):
        text = read_player_logs(ended.logs, player)
    else:
        with target.connect(run, credentials) as client:
            text = client.player_log(worker, player)
    text = text.replace("\r\n", "\n").expandtabs()
    click.echo(printable(text or f"Player {player} has no log."))


def _fetch_stats(run: str, credentials: Mapping[str, Any], cursor: int | None = None) -> "RunStats":
    if ended := target.find_ended_run(run):
        run_stats = ended.stats()
        for damage in ended.damage():
            click.echo(printable(damage), err=True)
        return run_stats
    with target.connect(run, credentials) as client:
        return client.stats(cursor)
