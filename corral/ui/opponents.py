"""The cards that show a behaviour's opponents: ratings, win rates and who beats whom."""

from collections.abc import Sequence

from nicegui import ui

from corral.ui import formats, widgets
from corral.ui.widgets import box, card, share_bars
from trainer_service.core.scoring.confidence import estimate_share
from trainer_service.core.scoring.games import DRAW
from trainer_service.core.stats.run_stats import Matchup, SelfPlayStats, WinRate

_MIN_GAMES = 4


def draw_win_rates(rates: Sequence[WinRate]) -> None:
    if not rates:
        return
    note = "The share of the points in the last games against each outside model."
    with card("Win rates", note):
        share_bars(
            (each.model, each.share, f"{each.share:.0%} of {formats.counted(each.games, 'game')}")
            for each in rates
        )


def draw_self_play(data: tuple[SelfPlayStats | None, float | None]) -> None:
    self_play, elo = data
    if self_play is None or elo is None:
        return
    note = "One team learns at a time, against past policies."
    if self_play.all_teams_learn:
        note = "Every team learns, except while a past policy plays it."
    with card("Self-play", note):
        with box("actions"):
            for team in self_play.teams:
                if self_play.all_teams_learn or team == self_play.learning_team:
                    widgets.chip("school", "good", f"Team {team}: learning")
                else:
                    widgets.chip("history", "neutral", f"Team {team}: opponent")
        _draw_ratings(elo, self_play)
    if matchups := [each for each in self_play.matchups if each.games >= _MIN_GAMES]:
        _draw_matchups(matchups)


def _draw_ratings(elo: float, self_play: SelfPlayStats) -> None:
    ratings = {"Now": elo}
    steps = self_play.opponent_steps  # An older release's statistics have none.
    for index, rating in reversed(list(enumerate(self_play.opponent_ratings))):
        ratings[f"Step {steps[index]:,}" if steps else f"Snapshot {index + 1}"] = rating
    low = min(ratings.values()) - 50  # Even the lowest rating gets a visible bar.
    high = max(ratings.values())
    share_bars(
        (label, (rating - low) / (high - low), f"ELO {rating:,.0f}")
        for label, rating in ratings.items()
    )


def _draw_matchups(matchups: Sequence[Matchup]) -> None:
    by_pair = {(each.step, each.opponent): each for each in matchups}
    opponents = list(dict.fromkeys(each.opponent for each in matchups))
    note = (
        "The policy's share of the points against each opponent, as training went on. Green is a "
        "clear win and red a clear loss. Red below green means that play goes in circles."
    )
    with card("Who beats whom", note), box("matchups"), ui.element("table"):
        with ui.element("tr"):
            for title in ("Policy at step", *opponents):
                with ui.element("th").props("scope=col"):
                    ui.label(title)
        for step in sorted({each.step for each in matchups}):
            with ui.element("tr"):
                with ui.element("th").props("scope=row"):
                    ui.label(f"{step:,}")
                for opponent in opponents:
                    _draw_cell(by_pair.get((step, opponent)))


def _draw_cell(matchup: Matchup | None) -> None:
    with ui.element("td") as cell:
        if matchup is None:
            return
        share = estimate_share(matchup.share * matchup.games, matchup.games)
        if abs(share.mean - DRAW) > share.margin:
            cell.classes("good" if share.mean > DRAW else "bad")
        cell.props["title"] = formats.counted(matchup.games, "game")
        ui.label(f"{share.mean:.0%}")
