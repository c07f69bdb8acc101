"""The three things that `corral evaluate` does: score models, play a match, rank checkpoints."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from corral.cli.display.evaluations import (
    describe_evaluations,
    describe_likeness,
    describe_ranking,
)
from corral.cli.display.matches import describe_match
from corral.cli.display.rounds import describe_rounds, describe_values
from corral.evaluation.comparing import Round, differences, play_rounds, rivals_of_first
from corral.evaluation.gate import Gate
from corral.evaluation.matches import HOW_TO_PAY_A_WIN, find_sides, play_match
from corral.evaluation.models import ModelSet
from corral.evaluation.ranking import RankedCheckpoint, rank_checkpoints
from corral.evaluation.scores import STOPPED_EARLY
from corral.evaluation.session import Session
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable

log = logging.getLogger(__name__)


def report_scores(session: Session, gate: Gate, *, as_json: bool) -> None:
    """Print the scores of the session's models, and raise `CorralError` if they fail the gate."""
    with session.running():
        rounds, missing = play_rounds(session, awaits_all=gate.has_conditions)
    failures = [gate.find_failures(results) for results in rounds]
    if missing and gate.judges(rounds[0]) and not failures[-1]:
        failures[-1].append(STOPPED_EARLY)
    swept = session.request.sweep
    if as_json:
        _print_json(list(_rounds_json(rounds, failures)))
    else:
        _print_text(session, _describe(rounds, failures, swept, gate, missing))
    if any(failures):
        sentences = [
            f"{_name_round(results, swept)}: {sentence}" if len(rounds) > 1 else sentence
            for results, own in zip(rounds, failures, strict=True)
            for sentence in own
        ]
        raise CorralError("\n".join(["The evaluation has failed.", *sentences]))
    for fault in dict.fromkeys(fault for results in rounds for fault in results[0].faults):
        log.warning("%s", fault)
    if missing:
        log.warning("The evaluation was stopped early, so the longest episodes are missing.")
    elif gate.judges(rounds[0]):
        log.info("The evaluation has passed.")


def _describe(
    rounds: Sequence[Round],
    failures: Sequence[Sequence[str]],
    swept: Collection[str],
    gate: Gate,
    missing: int,
) -> str:
    if len(rounds) == 1 and not swept:
        parts = [describe_evaluations(rounds[0])]
    else:
        limited = {limit.stat for results in rounds for each in results for limit in each.limits}
        gated_stats = {*limited, *gate.min_stats, *gate.max_stats}
        parts = [describe_rounds(rounds, failures, swept, gated_stats, missing)]
    parts += [
        describe_likeness(" ".join([each.model, *describe_values(each, swept)]), each)
        for results in rounds
        for each in results
        if each.likeness
    ]
    return "\n\n".join(parts)


def _name_round(results: Round, swept: Collection[str]) -> str:
    models = dict.fromkeys(each.model for each in results)
    return " ".join([*describe_values(results[0], swept), *models])


def _rounds_json(
    rounds: Sequence[Round], failures: Sequence[Sequence[str]]
) -> Iterator[dict[str, Any]]:
    pairs = list(rivals_of_first(rounds))
    for results, own in zip(rounds, failures, strict=True):
        for result in results:
            entry = result.to_json() | {"failures": own}
            for first in (first for rival, first in pairs if rival is result):
                found = differences(result, first, len(pairs))
                entry["compared_with"] = first.model
                entry["clear_differences"] = [each.figure for each in found if each.is_clear]
            yield entry


def report_match(session: Session, opponent_sources: Sequence[str], *, as_json: bool) -> None:
    """Play the session's models against other models, and print who wins."""
    opponents = session.load(opponent_sources)
    contestants = (session.models, opponents)
    with session.running():
        sides = find_sides(session)
        games, has_swapped = play_match(session, sides, contestants, session.request.episodes)
    ours = _list_paths(session.models)
    theirs = _list_paths(opponents)
    if as_json:
        result = {
            "model": ours,
            "versus": theirs,
            **games.counts,
            "share": games.share._asdict(),
            "has_swapped_sides": has_swapped,
        }
        _print_json([result | _conditions(session)])
    else:
        _print_text(session, describe_match(ours, theirs, games, has_swapped=has_swapped))
    if not (games.wins or games.losses):
        log.warning("Every game was a draw. If your game has winners: %s", HOW_TO_PAY_A_WIN)


def report_ranking(session: Session, *, as_json: bool) -> None:
    """Play every checkpoint of the session's run, and print them from best to worst."""
    sources = session.request.sources
    run = Path(str(sources[0]))
    if len(sources) > 1 or not run.is_dir():
        raise CorralError("--all-checkpoints takes one run's folder.")
    with session.running():
        ranking = rank_checkpoints(session, run)
    if as_json:
        _print_json([_checkpoint_json(checkpoint) | _conditions(session) for checkpoint in ranking])
    else:
        _print_text(session, describe_ranking(ranking))


def _list_paths(models: ModelSet) -> str:
    return " and ".join(str(model.path) for model in models.models)


def _checkpoint_json(checkpoint: RankedCheckpoint) -> dict[str, Any]:
    against = [
        {"step": step, **games.counts, "weighted_share": games.weighted_share._asdict()}
        for step, games in checkpoint.against.items()
    ]
    return checkpoint._asdict() | {
        "score": checkpoint.score._asdict(),
        "games": checkpoint.games.counts if checkpoint.games else None,
        "against": against,
    }


def _conditions(session: Session) -> dict[str, Any]:
    """Return what someone needs to repeat the evaluation."""
    return {"seed": session.settings.env_settings.seed, "parameters": session.parameters}


def _print_json(results: Sequence[Mapping[str, Any]]) -> None:
    click.echo(json.dumps(results, indent=2))


def _print_text(session: Session, text: str) -> None:
    swept = session.request.sweep
    if fixed := {name: value for name, value in session.parameters.items() if name not in swept}:
        parameters = ", ".join(f"{name} = {value}" for name, value in fixed.items())
        click.echo(printable(f"Played with {parameters}."))
    click.echo(printable(text))
