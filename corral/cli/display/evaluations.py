"""The results of `corral evaluate` as plain text. Callers must pass it through `printable`."""

from collections.abc import Sequence

from corral.cli.display.tables import format_table
from corral.evaluation.matches import Games
from corral.evaluation.ranking import RankedCheckpoint
from corral.evaluation.scores import Evaluation
from trainer_service.core.scoring.confidence import LEVEL, Estimate

_MAX_STATS = 40


def describe_evaluations(results: Sequence[Evaluation]) -> str:
    lines = []
    has_teams = any(each.team for each in results)
    for each in results:
        means = {"return": each.reward, "group return": each.group_reward, "length": each.length}
        figures = ", ".join(
            f"{name} {format_estimate(mean)}" for name, mean in means.items() if mean
        )
        team = f", team {each.team}" if has_teams else ""
        heading = f"{each.behavior}{team}, by {each.model} in {len(each.episodes):,} episode(s)"
        lines.append(f"{heading}: {f'mean {figures}' if figures else 'no score'}")
        if each.group_reward and each.full_score:
            lines.append(f"  score, the sum of both returns: {each.full_score.describe('group')}")
    stats = sorted(results[0].stat_estimates.items())
    for key, value in stats[:_MAX_STATS]:
        lines.append(f"  {key}: {format_estimate(value)}, from {value.samples:,} sample(s)")
    if len(stats) > _MAX_STATS:
        lines.append(f"  --json has {len(stats) - _MAX_STATS:,} more stats.")
    return "\n".join(lines)


def describe_match(ours: str, theirs: str, games: Games, *, has_swapped: bool) -> str:
    sides = "with sides swapped halfway" if has_swapped else "on one side"
    return (
        f"{ours} against {theirs}, {sides}: "
        f"{games.wins:,} wins, {games.draws:,} draws and {games.losses:,} losses.\n"
        f"Share of the points: {format_estimate(games.share, '.1%')}"
    )


def describe_ranking(ranking: Sequence[RankedCheckpoint]) -> str:
    lines = []
    for behavior in dict.fromkeys(each.behavior for each in ranking):
        own = [each for each in ranking if each.behavior == behavior]
        heading, style = ("share of the points", ".1%") if own[0].games else ("mean return", ".4g")
        rows = [(each.model, f"{each.step:,}", format_estimate(each.score, style)) for each in own]
        lines += ["", *format_table((behavior, "step", heading), rows)]
    return "\n".join(lines[1:])


def format_estimate(value: Estimate, style: str = ".4g") -> str:
    interval = (
        "" if value.low is None else f" ({LEVEL:.0%}: {value.low:{style}} to {value.high:{style}})"
    )
    return f"{value.mean:{style}}{interval}"
