"""`corral stats`, `corral diagnose` and `corral workers`: print a run's statistics."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from corral.cli import target
from corral.cli.display.diagnosis import describe_diagnosis
from corral.cli.display.reports import describe_run, describe_workers
from trainer_service.core.output.logs import printable
from trainer_service.core.stats.run_stats import RunStats
from workers.envs.log_file import read_player_logs

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")


@click.command(
    params=target.parameters(),
    help=f"Show how a run is doing, or how it ended. {target.RUN_HELP}",
)
@_json_option
@click.option(
    "--cursor",
    type=click.IntRange(0, 2**63),
    help="Add a live run's summaries since this cursor to the JSON; 0 gives all.",
)
def stats(run: str, as_json: bool, cursor: int | None, **credentials: Any) -> None:
    run_stats = _fetch_stats(run, credentials, cursor)
    click.echo(json.dumps(asdict(run_stats)) if as_json else printable(describe_run(run_stats)))


@click.command(
    params=target.parameters(),
    short_help="Say why a run's agents do not learn.",
    help="Show what may keep a live or finished run from learning, and what its agents see and do. "
    + target.RUN_HELP,
)
def diagnose(run: str, **credentials: Any) -> None:
    click.echo(printable(describe_diagnosis(_fetch_stats(run, credentials))))


@click.command(
    params=target.parameters(), help=f"List a run's workers and players. {target.RUN_HELP}"
)
@_json_option
@click.option("--remove", metavar="NAME", help="Instead, make this worker leave the run.")
@click.option(
    "--log",
    type=(str, click.IntRange(0, 65535)),
    metavar="NAME PLAYER",
    help="Instead, show the end of the logs of this worker's player.",
)
def workers(
    run: str, as_json: bool, remove: str | None, log: tuple[str, int] | None, **credentials: Any
) -> None:
    if log is not None:
        text = _fetch_log(run, credentials, *log).replace("\r\n", "\n").expandtabs()
        click.echo(printable(text or "It has no log."))
        return
    with target.connect(run, credentials) as client:
        if remove is not None:
            client.remove_worker(remove)
            click.echo(printable(f"Removed {remove}."), err=as_json)
            return
        connected = client.workers()
        troubles = client.stats().troubles
    as_dicts = list(map(asdict, connected))
    click.echo(json.dumps(as_dicts) if as_json else printable(describe_workers(connected)))
    for trouble in troubles:
        click.echo(printable(trouble.describe()), err=as_json)


def _fetch_log(run: str, credentials: Mapping[str, Any], worker: str, player: int) -> str:
    if folder := target.find_ended_run(run):
        return read_player_logs(folder.logs, player)
    with target.connect(run, credentials) as client:
        return client.player_log(worker, player)


def _fetch_stats(run: str, credentials: Mapping[str, Any], cursor: int | None = None) -> RunStats:
    if folder := target.find_ended_run(run):
        stats = folder.stats()
        for damage in folder.damage():
            click.echo(printable(damage), err=True)
        return stats
    with target.connect(run, credentials) as client:
        return client.stats(cursor)
