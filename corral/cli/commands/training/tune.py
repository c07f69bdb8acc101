"""`corral tune`: search for the settings with which a scene learns best."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.help_layout import examples

if TYPE_CHECKING:
    from corral.tuning.records import SearchRecord

log = logging.getLogger(__name__)

_WHAT = cloup.OptionGroup("The search")
_WHERE = cloup.OptionGroup("Where the trials run")
_SEARCH_FLAGS = [
    cloup.Option(
        ["--search", "ranges"],
        group=_WHAT,
        multiple=True,
        metavar="KEY=RANGE",
        help="Try values of a setting from a range, as in learning_rate=1e-5..1e-2, or from a "
        "list, as in hidden_units=64,128,256. Repeat the flag for each setting.",
    ),
    cloup.Option(
        ["--trials"],
        group=_WHAT,
        type=click.IntRange(min=1),
        default=16,
        show_default=True,
        metavar="N",
        help="Run this many trials in all, counting the trials from before a resume.",
    ),
    cloup.Option(
        ["--minimize"],
        group=_WHAT,
        metavar="STAT",
        help="Rank the trials by this stat of the scene, lowest first, instead of by their score.",
    ),
    cloup.Option(
        ["--maximize"], group=_WHAT, metavar="STAT", help="As --minimize, but highest first."
    ),
    cloup.Option(
        ["--run-id", "name"],
        group=_WHAT,
        default="tune",
        show_default=True,
        metavar="NAME",
        help="Keep the search and its trials in this folder within the results folder.",
    ),
    cloup.Option(
        ["--resume"],
        group=_WHAT,
        is_flag=True,
        help="Continue a search that was stopped, or give a search more --trials. Repeat the "
        "search's CONFIG and its other flags.",
    ),
    cloup.Option(
        ["--parallel"],
        group=_WHERE,
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Run this many trials at once.  [default: as many as the cores allow, and with "
        "--torch-device cuda at most one for each GPU]",
    ),
    cloup.Option(
        ["--ray-address"],
        group=_WHERE,
        metavar="ADDRESS",
        help="Run the trials on this Ray cluster, of which this machine must be a node.",
    ),
]


@click.command(
    cls=mlagents_flags.Command,
    params=[run_flags.CONFIG, *_SEARCH_FLAGS, *run_flags.flags_of("tune")],
    epilog=examples(
        "corral tune config.yaml --env Builds/Game --search learning_rate=1e-5..1e-2",
        "corral tune --env builtin:ball --search hidden_units=32,64,128 --trials 6",
    ),
)
@click.pass_context
def tune(
    context: click.Context,
    /,
    ranges: Sequence[str],
    trials: int,
    minimize: str | None,
    maximize: str | None,
    name: str,
    resume: bool,
    parallel: int | None,
    ray_address: str | None,
    **values: Any,
) -> None:
    """Search for the settings with which a game learns best.

    Each trial trains CONFIG with other values for the settings that --search names. Trials that
    fall clearly behind are stopped early. At the end, corral ranks the trials and writes the best
    configuration to best.yaml in the search's folder.

    The trials train on the CPU, unless you give --torch-device cuda.
    """
    from corral.extras import require_extra

    require_extra("tune", "optuna")

    from corral.tuning.planning import TrialPlanner
    from corral.tuning.ranges import Range
    from corral.tuning.records import StatGoal
    from corral.tuning.search import SearchOptions, run_search, write_best

    request = run_flags.read_request(**values)
    if minimize and maximize:
        raise click.UsageError("Give only one of --minimize and --maximize.")
    stat = minimize or maximize
    goal = StatGoal(stat=stat, is_lower_better=bool(minimize)) if stat else None
    planner = TrialPlanner.of(request, name, is_local=ray_address is None, goal=goal)
    options = SearchOptions(
        ranges=[Range.parse(text) for text in ranges],
        trials=trials,
        parallel=parallel,
        resume=resume,
        ray_address=ray_address,
        environ=context.obj,
    )
    search, stop = run_search(planner, options)
    _show_ranking(search, ranks_by_games=planner.ranks_by_games)
    if stop.received or search.in_state("unfinished"):
        log.info("To continue the search, give the same command with --resume.")
    write_best(search, planner)
    context.exit(stop.exit_code)


def _show_ranking(search: "SearchRecord", *, ranks_by_games: bool) -> None:
    from corral.cli.display.tables import format_table
    from corral.tuning.descriptions import describe_score, describe_state
    from trainer_service.core.output.logs import printable

    keys = [searched.key for searched in search.ranges]
    rows = []
    for trial in search.ranking():
        score = describe_score(trial, search.goal, ranks_by_games=ranks_by_games)
        values = [trial.values[key] for key in keys]
        rows.append((trial.name, describe_state(trial), score, *values))
    figure = search.goal.stat if search.goal else "score"
    lines = format_table(("Trial", "state", figure, *keys), rows)
    click.echo(printable("\n".join(lines)))
