"""A behaviour's recent results against each outside model."""

from collections import defaultdict, deque
from statistics import fmean

from trainer_service.core.protocol import Game
from trainer_service.core.scoring.games import DRAW
from trainer_service.core.stats.run_stats import WinRate
from trainer_service.runs.metadata import OutsideResults

_RECENT_GAMES = 200  # on each side


class WinRates:
    """Knows the models by number. Each side counts equally, however many games it has had."""

    def __init__(self, start: OutsideResults) -> None:
        self._points: defaultdict[int, dict[int, deque[float]]] = defaultdict(dict)
        for model, by_team in start.items():
            for team, points in by_team.items():
                self._points[model][team] = deque(points, _RECENT_GAMES)

    def __contains__(self, model: int) -> bool:
        return model in self._points

    def add(self, model: int, game: Game) -> None:
        points = self._points[model].setdefault(game.team, deque(maxlen=_RECENT_GAMES))
        points.append(DRAW if game.result is None else game.result)

    def against(self, model: int, name: str) -> WinRate:
        by_team = self._points[model].values()
        return WinRate(name, fmean(map(fmean, by_team)), sum(map(len, by_team)))

    def state(self) -> OutsideResults:
        return {
            model: {team: list(points) for team, points in by_team.items()}
            for model, by_team in self._points.items()
        }
