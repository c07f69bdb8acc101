"""Who beats whom, as plain text. Callers must pass the text through `printable`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from corral.cli.display.tables import PERCENT, format_estimate, format_table
from corral.evaluation.exploiter import Exploit
from corral.evaluation.ranking import RankedCheckpoint, find_cycle
from trainer_service.core.output.commands import command_line
from trainer_service.core.scoring.tally import Games

_MAX_COLUMNS = 16


def describe_match(ours: str, theirs: str, games: Games, *, has_swapped: bool) -> str:
    sides = "with sides swapped halfway" if has_swapped else "on one side"
    return (
        f"{ours} against {theirs}, {sides}: "
        f"{games.wins:,} wins, {games.draws:,} draws and {games.losses:,} losses.\n"
        f"Share of the points: {format_estimate(games.share, PERCENT)}"
    )


def describe_exploit(exploit: Exploit, folder: Path) -> str:
    games = exploit.games
    lead = games.lead
    exploiter = f"After {exploit.steps:,} steps, the exploiter"
    lines = [
        describe_match(exploiter, "the model", games, has_swapped=exploit.has_swapped_sides),
        f"Lead in reward, for each game: {format_estimate(lead, '.3g')}",
    ]
    if lead.low is None or lead.low <= 0:
        lines.append("The exploiter has no clear lead. With more --max-steps it may yet find one.")
        return "\n".join(lines)
    if exploit.halfway_step is not None:
        lines.append(f"It had half of that lead by step {exploit.halfway_step:,}.")
    if not exploit.has_swapped_sides:
        lines.append("The lead includes any advantage of the exploiter's side.")
    flag = command_line(["--opponent", folder])
    lines.append(f"To train against the exploiter, add to corral train: {flag}")
    return "\n".join(lines)


def describe_tournament(ranking: Sequence[RankedCheckpoint]) -> Iterator[str]:
    """Yield the lines of a table of one behaviour's checkpoints against each other, by step."""
    by_step = sorted(ranking[:_MAX_COLUMNS], key=lambda each: each.step)
    steps = [each.step for each in by_step]
    rows = [
        (f"{each.step:,}", *(_format_result(each.against.get(step)) for step in steps))
        for each in by_step
    ]
    yield "Each row's share against each column, with wins weighted by margin. A * is clear of 50%."
    yield from format_table(("step", *(f"{step:,} " for step in steps)), rows)
    if cycle := find_cycle(ranking):
        first, second, third = (f"{step:,}" for step in cycle)
        yield (
            f"Play goes in circles: step {first} beats {second}, which beats {third}, which beats "
            f"{first}. A player could exploit each of them."
        )


def _format_result(games: Games | None) -> str:
    if games is None:
        return "- "
    is_clear = games.is_clear_loss or games.for_opponent().is_clear_loss
    return f"{games.weighted_share.mean:.0%}{'*' if is_clear else ' '}"
