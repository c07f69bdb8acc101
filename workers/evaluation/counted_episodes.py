"""Choosing which of a brain's episodes count in an evaluation, and collecting their results."""

from collections.abc import Hashable
from typing import NamedTuple

from trainer_service.core.scoring.games import GameResult, result_of_last_reward
from trainer_service.core.simulation import AgentSteps
from workers.rollout.episodes import AgentEpisode, EpisodeTracker


class CountedEpisode(NamedTuple):
    """One agent's episode.

    Attributes:
        group_reward: Only on the last episode of a group's trial.
        trial: The same number for the members of one group, whose results are not independent.
        result: Only on the last episode of a trial: 1 for a win, 0.5 for a draw and 0 for a loss.
            With several teams, the result compares the teams, and is None if the opponents are
            unknown. With one team, it is the sign of the last reward, and Max Step is a draw.
        is_unfinished: Whether the episode was overdue, and counts with its figures so far.
        margin: With several teams, by how much reward the game was won.
    """

    reward: float
    decisions: int
    group_reward: float | None
    trial: int
    result: float | None
    is_unfinished: bool = False
    margin: float = 0.0


class CountedEpisodes:
    """Counts the first episodes to begin, since the first to end would be the shortest.

    A *trial* is a lone agent's episode or a whole group's.
    """

    def __init__(self, wanted: int, *, counts_groups: bool) -> None:
        """Count `wanted` episodes, or with `counts_groups` so many trials."""
        self.tracker = EpisodeTracker()
        self._wanted = wanted
        self._to_start = wanted
        self._cuts: dict[int, int] = {}  # by player
        self._counts_groups = counts_groups
        self._trials: dict[Hashable, int] = {}  # by `GroupEpisode`, or by a lone `AgentEpisode`
        self._running: dict[AgentEpisode, int] = {}  # with their trials' numbers
        self._finished: dict[AgentEpisode, CountedEpisode] = {}

    @property
    def finished(self) -> list[CountedEpisode]:
        return list(self._finished.values())

    @property
    def is_complete(self) -> bool:
        return self._to_start <= 0 and not self._running

    def is_running(self, episode: AgentEpisode | None) -> bool:
        """Whether an episode counts, and has not ended."""
        return episode in self._running

    def add_decisions(self, player: int, entries: AgentSteps, tick: int) -> None:
        for episode in self.tracker.add_decisions(player, entries, 0, tick):
            trial = episode.group or episode
            if trial in self._trials:
                if not self._counts_groups:
                    self._to_start -= 1
            elif self._to_start > 0:
                self._trials[trial] = len(self._trials)
                self._to_start -= 1
            else:
                continue
            self._running[episode] = self._trials[trial]

    def give_up_overdue(self, player: int, tick: int) -> None:
        """Call this at every tick, since an agent may stop deciding without ending its episode."""
        self.tracker.record_tick(player, tick)
        overdue = self.tracker.take_overdue()
        for _, episode in overdue:
            self._finish(episode, is_unfinished=True)
        if self.tracker.counts(player).cut > self._cuts.get(player, 0):
            self._start_again(player)
        elif overdue and self._are_all_stuck(player):
            self._to_start = 0  # No more episodes will begin.

    def add_endings(self, player: int, entries: AgentSteps, tick: int) -> list[AgentEpisode]:
        """Return all the episodes that have ended, whether they count or not."""
        ended = self.tracker.add_endings(player, entries, tick)
        for episode in ended:
            self._finish(episode, is_unfinished=False)
        return ended

    def has_finished(self, episode: AgentEpisode) -> bool:
        """Whether an episode counts, and has ended in time."""
        return episode in self._finished and not episode.is_overdue

    def set_result(self, episode: AgentEpisode, game: GameResult | None) -> None:
        counted = self._finished[episode]._replace(result=None)
        if game is not None:
            counted = counted._replace(result=game.result, margin=game.margin)
        self._finished[episode] = counted

    def _start_again(self, player: int) -> None:
        """Count afresh, since a group never ends and the episodes so far lack its return."""
        self._cuts[player] = self.tracker.counts(player).cut
        self._to_start = self._wanted
        self._trials.clear()
        self._running.clear()
        self._finished.clear()

    def _are_all_stuck(self, player: int) -> bool:
        return all(each.is_overdue for each in self.tracker.running(player).values())

    def _finish(self, episode: AgentEpisode, *, is_unfinished: bool) -> None:
        trial = self._running.pop(episode, None)
        if trial is None:
            return
        result = None
        if episode.is_last:
            result = result_of_last_reward(episode.last_reward, is_terminated=episode.is_terminated)
        self._finished[episode] = CountedEpisode(
            episode.reward, episode.decisions, episode.group_reward, trial, result, is_unfinished
        )
