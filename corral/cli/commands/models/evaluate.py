"""`corral evaluate`: score models, hold them to a gate, or play them against each other."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import cloup

from corral.cli import mlagents_flags, run_flags
from corral.cli.completion import complete_file
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples, groups_first
from trainer_service.core.errors import CorralError

_Command = TypeVar("_Command", bound=Callable[..., Any])
_GATE_OPTIONS = ("min_reward", "min_stat", "max_stat", "baseline")


def _read_limits(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> dict[str, float]:
    return dict(run_flags.read_named_numbers(context, option, texts))


def _read_sweep(
    _context: click.Context, _option: click.Parameter, texts: Sequence[str]
) -> dict[str, list[float]]:
    """Read each `NAME=NUMBER,NUMBER`. A name that is given twice gets all of its values."""
    sweep: dict[str, list[float]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        numbers = listed.replace(",", " ").split()  # PowerShell turns the commas into spaces.
        if not (name.strip() and numbers and all(map(run_flags.is_finite_number, numbers))):
            raise click.BadParameter(f"{text!r} should be like track=4,5,6.")
        name = name.strip().removeprefix("environment_parameters.")
        sweep[name] = list(dict.fromkeys([*sweep.get(name, []), *map(float, numbers)]))
    return sweep


def _limit_option(name: str, metavar: str, help: str) -> Callable[[_Command], _Command]:
    return cloup.option(name, multiple=True, metavar=metavar, callback=_read_limits, help=help)


@groups_first("Scoring", "Comparing models", "Passing or failing a test")
@click.command(
    cls=mlagents_flags.Command,
    params=run_flags.flags_of("evaluate"),
    epilog=examples(
        "corral evaluate results/first --env Builds/Game --no-graphics",
        "corral evaluate results/new --versus results/old --env Builds/Game",
        "corral evaluate results/first --env Builds/Game --min-reward 0.8",
        "corral evaluate results/a results/b --env Builds/Game --sweep track=4,5,6",
    ),
)
@cloup.argument(
    "sources",
    metavar="MODEL...",
    nargs=-1,
    required=True,
    shell_complete=complete_file,
    help="A run's folder, an ONNX file or a checkpoint. Write BEHAVIOR=FILE to give a file to "
    "one behavior. Models for the same behavior take turns, and are compared.",
)
@cloup.option_group(
    "Scoring",
    cloup.option(
        "--episodes",
        type=click.IntRange(min=1),
        default=100,
        show_default=True,
        metavar="N",
        help="Play this many episodes, or this many games with --versus.",
    ),
    cloup.option("--best", is_flag=True, help="Play a run's best models instead of its last."),
    cloup.option("--json", "as_json", is_flag=True, help="Print JSON instead of text."),
)
@cloup.option_group(
    "Comparing models",
    cloup.option(
        "--sweep",
        multiple=True,
        metavar="NAME=VALUES",
        callback=_read_sweep,
        help="Play with each of these values of an environment parameter, as in track=4,5,6. "
        "Repeat the flag to play every combination.",
    ),
    cloup.option(
        "--like",
        type=click.Path(path_type=Path),
        metavar="DEMO",
        help="Compare the model's actions with those in this recording.",
    ),
    cloup.option(
        "--versus",
        multiple=True,
        metavar="MODEL",
        shell_complete=complete_file,
        help="Play games against this model, and count the wins.",
    ),
    cloup.option(
        "--all-checkpoints", is_flag=True, help="Play every checkpoint of a run, and rank them."
    ),
)
@cloup.option_group(
    "Passing or failing a test",
    "A failure gives exit code 1, so a script can check a model or a build.",
    _limit_option(
        "--min-reward", "[BEHAVIOR=]NUMBER", "Fail if the mean return is below this number."
    ),
    _limit_option("--min-stat", "KEY=NUMBER", "Fail if the scene's stat KEY is below this number."),
    _limit_option("--max-stat", "KEY=NUMBER", "Fail if the scene's stat KEY is above this number."),
    cloup.option(
        "--baseline",
        type=run_flags.FILE,
        help="Compare with this file, which an earlier --json printed. Fail if a return has "
        "clearly fallen, or if a stat of the scene has clearly changed.",
    ),
    cloup.option(
        "--time-limit",
        type=run_flags.NumberRange(min=0, min_open=True),
        metavar="SECONDS",
        help="Fail if the evaluation takes longer than this time.",
    ),
)
@click.pass_context
def evaluate(
    context: click.Context, /, sources: Sequence[str], as_json: bool, **values: Any
) -> None:
    """Play models, and report their return or who wins.

    The models act just as they would in Unity, with the environment parameters that they were
    trained with. The report gives the mean return, which is an episode's total reward, with its
    95% confidence interval. A crash or an invalid value gives no score, and exit code 1. A
    model that breaks the limits of its training gives exit code 1 too.
    """
    from corral.cli.actions.evaluation import report_match, report_ranking, report_scores
    from corral.evaluation.gate import Gate, read_baseline
    from corral.evaluation.session import EvaluationRequest, Session
    from corral.runtime.options.values import overrides

    show_logs(to_stderr=True)
    has_gate = any(values[key] for key in _GATE_OPTIONS)
    modes = [has_gate, bool(values["versus"]), values["all_checkpoints"]]
    if modes.count(True) > 1:
        raise CorralError(
            "Give only one of --versus, --all-checkpoints, and conditions such as --min-reward."
        )
    if (values["versus"] or values["all_checkpoints"]) and (values["sweep"] or values["like"]):
        raise CorralError("--sweep and --like cannot go with --versus or --all-checkpoints.")
    request = EvaluationRequest(
        sources=sources,
        episodes=values["episodes"],
        best=values["best"],
        deterministic=values["deterministic"],
        mean_actions=values["mean_actions"],
        sweep=values["sweep"],
        like=values["like"],
        time_limit_s=values["time_limit"],
        flags=overrides(values),
        assignments=values["assignments"],
        environ=context.obj,
    )
    session = Session(request)
    if values["versus"]:
        report_match(session, values["versus"], as_json=as_json)
    elif values["all_checkpoints"]:
        report_ranking(session, as_json=as_json)
    else:
        gate = Gate(
            min_rewards=values["min_reward"],
            min_stats=values["min_stat"],
            max_stats=values["max_stat"],
            baseline=read_baseline(values["baseline"]) if values["baseline"] else (),
        )
        report_scores(session, gate, as_json=as_json)
    context.exit(session.players.stop.exit_code)
