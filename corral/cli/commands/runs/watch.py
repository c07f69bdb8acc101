"""`corral watch`: a live view of a run, with reward curves."""

from typing import Any

import click
import cloup

from corral.cli import target
from corral.cli.help_layout import examples


@cloup.command(
    epilog=examples("corral watch results/first", "corral watch 10.0.0.5:7600 --token-file token")
)
@target.run_argument
@cloup.option_group(
    "Display",
    cloup.option(
        "--interval",
        "interval_s",
        type=click.FloatRange(0.1, 3600),
        default=1.0,
        show_default=True,
        metavar="SECONDS",
        help="Wait this long between two refreshes.",
    ),
)
@target.credential_options
def watch(run: str, interval_s: float, **credentials: Any) -> None:
    """Watch a live run and its reward curves in the terminal.

    The view stays until the run ends. Ctrl-C closes the view and leaves the run training.
    """
    from corral.cli.actions.watching import watch_run

    with target.connect(run, credentials) as client:
        watch_run(client, interval_s)
