"""`corral evaluate`: score models, hold them to a gate, or play them against each other."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.logs import show_logs
from corral.runtime import setting_flags
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable

if TYPE_CHECKING:  # The commands import these late, since they import ONNX Runtime.
    from corral.evaluation.session import Session

log = logging.getLogger(__name__)

_Command = TypeVar("_Command", bound=Callable[..., Any])
_FLAGS = mlagents_flags.PLAYER_FLAGS | {"--time-scale", "--width", "--height", "--quality-level"}
_GATE_OPTIONS = ("min_reward", "min_stat", "max_stat", "baseline")


def _read_limits(
    _: click.Context, option: click.Parameter, texts: Sequence[str]
) -> dict[str, float]:
    limits = {}
    for text in texts:
        name, _equals, number = text.rpartition("=")
        limits[name] = math.nan
        with suppress(ValueError):
            limits[name] = float(number)
        if not math.isfinite(limits[name]) or not (name or option.name == "min_reward"):
            raise click.BadParameter(f"{text!r} should be like {option.metavar}.")
    return limits


def _limit_option(name: str, metavar: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(name, multiple=True, metavar=metavar, callback=_read_limits, help=help)


@click.command(
    cls=mlagents_flags.Command,
    params=[*mlagents_flags.options(lambda name: name in _FLAGS), run_flags.SET],
    short_help="Play models, and report their return or who wins.",
    help="Play models just as Unity would, and report the mean return with its 95% confidence "
    "interval. A MODEL is a run's folder, an ONNX file, a checkpoint, or Behavior=FILE. It plays "
    "with the parameters that it was trained with. A crash or an invalid value gives no score, "
    "and exit code 1.",
)
@click.argument("sources", metavar="MODEL...", nargs=-1, required=True)
@click.option("--episodes", type=click.IntRange(min=1), default=100, show_default=True, metavar="N")
@click.option("--best", is_flag=True, help="Take a run's best models instead of its last.")
@click.option("--deterministic", is_flag=True, help="Take the likeliest action, never sampling.")
@click.option(
    "--versus", multiple=True, metavar="MODEL", help="Play --episodes games against this."
)
@click.option("--all-checkpoints", is_flag=True, help="Rank the checkpoints of a run.")
@_limit_option("--min-reward", "[BEHAVIOR=]NUMBER", "Fail below this mean return.")
@_limit_option("--min-stat", "KEY=NUMBER", "Fail if a stat of the scene is below this.")
@_limit_option("--max-stat", "KEY=NUMBER", "Fail if a stat of the scene is above this.")
@click.option("--baseline", type=run_flags.FILE, help="Fail if clearly below this earlier --json.")
@click.option(
    "--time-limit",
    type=run_flags.NumberRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Fail if it takes longer.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def evaluate(context: click.Context, /, sources: Sequence[str], **values: Any) -> None:
    from corral.evaluation.session import EvaluationRequest, Session

    show_logs(to_stderr=True)
    has_gate = any(values[key] for key in _GATE_OPTIONS)
    if has_gate + bool(values["versus"]) + values["all_checkpoints"] > 1:
        raise CorralError("Give only one of --versus, --all-checkpoints, and a gate's conditions.")
    request = EvaluationRequest(
        sources=sources,
        episodes=values["episodes"],
        best=values["best"],
        deterministic=values["deterministic"],
        time_limit_s=values["time_limit"],
        flags=setting_flags.overrides(values),
        assignments=values["assignments"],
        environ=context.obj,
    )
    play = _play_match if values["versus"] else _rank if values["all_checkpoints"] else _score
    play(session := Session(request), values)
    context.exit(session.players.stop.exit_code)


def _score(session: "Session", values: Mapping[str, Any]) -> None:
    from corral.cli.display.evaluations import describe_evaluations
    from corral.evaluation.gate import Gate, read_baseline
    from corral.evaluation.scores import score_models

    gate = Gate(
        min_rewards=values["min_reward"],
        min_stats=values["min_stat"],
        max_stats=values["max_stat"],
        baseline=read_baseline(values["baseline"]) if values["baseline"] else (),
    )
    with session.running():
        results = score_models(session, session.models, awaits_all=gate.has_conditions)
    failures = gate.find_failures(results)
    as_json = [each.to_json() | {"failures": failures} for each in results]
    _print(session, values, as_json, describe_evaluations(results))
    if failures:
        raise CorralError("\n".join(["The evaluation has failed.", *failures]))
    for fault in results[0].faults:
        log.warning("%s", fault)
    if not all(each.is_complete for each in results):
        log.warning("It was stopped early, so the longest episodes are missing.")
    if gate.has_conditions:
        log.info("The evaluation has passed.")


def _play_match(session: "Session", values: Mapping[str, Any]) -> None:
    from corral.cli.display.evaluations import describe_match
    from corral.evaluation.matches import HOW_TO_PAY_A_WIN, find_sides, play_match

    contestants = session.models, session.load(values["versus"])
    with session.running():
        games, has_swapped = play_match(
            session, find_sides(session), contestants, values["episodes"]
        )
    ours, theirs = (" and ".join(str(m.path) for m in each.models) for each in contestants)
    as_json = {"model": ours, "versus": theirs, **asdict(games), "share": games.share._asdict()}
    as_json |= {"has_swapped_sides": has_swapped, **_conditions(session)}
    _print(session, values, [as_json], describe_match(ours, theirs, games, has_swapped=has_swapped))
    if not (games.wins or games.losses):
        log.warning("Every game was a draw. If that is not meant: %s", HOW_TO_PAY_A_WIN)


def _rank(session: "Session", values: Mapping[str, Any]) -> None:
    from corral.cli.display.evaluations import describe_ranking
    from corral.evaluation.ranking import rank_checkpoints

    run, *others = (Path(str(source)) for source in session.request.sources)
    if others or not run.is_dir():
        raise CorralError("--all-checkpoints takes one run's folder.")
    with session.running():
        ranking = rank_checkpoints(session, run)
    as_json = [
        each._asdict()
        | {"score": each.score._asdict(), "games": each.games and asdict(each.games)}
        | _conditions(session)
        for each in ranking
    ]
    _print(session, values, as_json, describe_ranking(ranking))


def _conditions(session: "Session") -> dict[str, Any]:
    return {"seed": session.settings.env_settings.seed, "parameters": session.parameters}


def _print(
    session: "Session", values: Mapping[str, Any], as_json: Sequence[Mapping[str, Any]], text: str
) -> None:
    if parameters := ", ".join(f"{name} = {value}" for name, value in session.parameters.items()):
        text = f"Played with {parameters}.\n{text}"
    click.echo(json.dumps(as_json, indent=2) if values["as_json"] else printable(text))
