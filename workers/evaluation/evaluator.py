"""Playing exported models for some episodes, with no learner."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain, Lesson
from trainer_service.core.scoring.games import GameJudge, Outcome
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player
from workers.evaluation.action_tally import ActionTally
from workers.evaluation.counted_episodes import CountedEpisodes
from workers.evaluation.counted_stats import CountedStats
from workers.rollout.episodes import AgentEpisode
from workers.rollout.memories import AgentMemories
from workers.rollout.unity_model import UnityModel
from workers.rollout.validation import find_faults

_AWAITED_TICKS = 2000

ModelChooser = Callable[[Brain, BehaviorSpec, Collection[str]], UnityModel]
"""Returns a brain's model, or raises `CorralError`. The last argument names the behaviours seen."""


class SceneFaultError(CorralError):
    """The scene has done something after which no score could be trusted."""


class BrainEvaluation(NamedTuple):
    """The state of one team of one behaviour."""

    model: UnityModel
    memories: AgentMemories
    episodes: CountedEpisodes


class Evaluator:
    """Plays the models from a reset, and counts the episodes of every team of every behaviour.

    Attributes:
        harmless_faults: Invalid values that no model read and that no return depends on.
        specs: Of each brain.
        tallies: How each brain has used its actions.
        sampled_tallies: What a brain with unsampled discrete actions would otherwise have chosen.
        stats: What the scene has recorded during the counted episodes.
        ticks: The number of ticks answered, over all players.
    """

    def __init__(
        self,
        choose_model: ModelChooser,
        episodes: int,
        games_of: Brain | None = None,
        awaited: Collection[UnityModel] = (),
        side_of: Callable[[Brain], Hashable] = attrgetter("team"),
    ) -> None:
        """Set up the evaluation.

        Args:
            episodes: The number of episodes to count for each brain.
            games_of: If given, count `episodes` games of this brain, and nothing of other brains.
            awaited: Models whose behaviours get some time to appear.
            side_of: Tells the sides of a game apart.
        """
        self._choose_model = choose_model
        self._episodes = episodes
        self._games_of = games_of
        self._awaited = awaited
        self._side_of = side_of
        self._judges: defaultdict[int, GameJudge] = defaultdict(GameJudge)  # by player
        self._unjudged: dict[Outcome, tuple[CountedEpisodes, AgentEpisode]] = {}
        self.stats = CountedStats()
        self.by_brain: dict[Brain, BrainEvaluation] = {}
        self.specs: dict[Brain, BehaviorSpec] = {}
        self.tallies: dict[Brain, ActionTally] = {}
        self.sampled_tallies: dict[Brain, ActionTally] = {}
        self.harmless_faults: dict[str, str] = {}
        self.ticks = 0
        self._begun_players: set[int] = set()

    @property
    def is_complete(self) -> bool:
        """Whether every brain seen so far, and at least one, has finished enough episodes."""
        if self.ticks < _AWAITED_TICKS and self.unplayed(self._awaited):
            return False
        if self._games_of is not None:
            has_open_game = any(map(self._is_awaited, self._unjudged))
            if has_open_game or self._games_of not in self.by_brain:
                return False
        if not self.by_brain:
            return False
        return all(each.episodes.is_complete for each in self.by_brain.values())

    def unplayed(self, models: Collection[UnityModel]) -> list[UnityModel]:
        """Return the models that no brain has been given."""
        played = [each.model for each in self.by_brain.values()]
        return [model for model in models if model not in played]

    def step(self, player: Player, tick: Tick, lesson: Lesson) -> None:
        """Record a player's tick, and answer it with the models' actions.

        Raises:
            SceneFaultError: The scene gave an invalid value, or the Editor has crashed.
            CorralError: A behaviour has no model.
        """
        if player.number not in self._begun_players:
            self._begun_players.add(player.number)
            # Other models began the player's running episodes, or other parameters did.
            if not tick.is_first or player.lesson != lesson.serial:
                player.request_reset()
                player.reply({}, lesson)
                return
        elif tick.is_first:
            raise SceneFaultError(f"Player {player.number} has started again, as after a crash.")
        self._add_new_brains(tick)
        self.ticks += 1
        playing = self._which_count(player, tick) if tick.stats else []
        ended = {brain: self._end(player, brain, each) for brain, each in tick.endings.items()}
        if tick.stats:
            ending = [
                self.by_brain[brain].episodes.has_finished(episode)
                for brain, episodes in ended.items()
                for episode in episodes
            ]
            self.stats.add(tick.stats, ending, playing)
        if ended and self._has_several_sides():
            self._judge_games(player, ended)
        actions = {brain: self._act(player, brain, each) for brain, each in tick.decisions.items()}
        for each in self.by_brain.values():
            each.episodes.give_up_overdue(player.number, player.ticks)
        player.reply(actions, lesson)

    def _has_several_sides(self) -> bool:
        return len({self._side_of(brain) for brain in self.by_brain}) > 1

    def _which_count(self, player: Player, tick: Tick) -> list[bool]:
        """Say of each running episode whether it counts, in Unity's order of the agents."""
        counts = []
        for brain, (_, _, counted) in self.by_brain.items():
            running = counted.tracker.running(player.number)
            deciding = tick.decisions[brain].agent.tolist() if brain in tick.decisions else []
            deciding = [agent for agent in deciding if agent in running]
            agents = dict.fromkeys([*deciding, *running])  # each agent once, in this order
            counts += [counted.is_running(running[agent]) for agent in agents]
        return counts

    def _end(self, player: Player, brain: Brain, entries: AgentSteps) -> list[AgentEpisode]:
        self._check(entries)
        self.by_brain[brain].memories.forget(player.number, entries.agent)
        self.tallies[brain].end_episodes(_agents(player, entries))
        return self.by_brain[brain].episodes.add_endings(player.number, entries, player.ticks)

    def _judge_games(self, player: Player, ended: Mapping[Brain, Sequence[AgentEpisode]]) -> None:
        outcomes = []
        for brain, episodes in ended.items():
            counted = self.by_brain[brain].episodes
            for episode in episodes:
                if not episode.is_last:
                    continue
                outcome = episode.outcome(self._side_of(brain))
                outcomes.append(outcome)
                if counted.has_finished(episode):
                    counted.set_result(episode, None)
                    self._unjudged[outcome] = counted, episode

        def running_since() -> set[int]:
            trackers = (each.episodes.tracker for each in self.by_brain.values())
            return set().union(*(each.first_ticks(player.number) for each in trackers))

        if not outcomes:
            return
        for outcome, result in self._judges[player.number].judge(outcomes, running_since):
            if outcome in self._unjudged:
                counted, episode = self._unjudged.pop(outcome)
                if counted.has_finished(episode):
                    counted.set_result(episode, result)

    def _is_awaited(self, outcome: Outcome) -> bool:
        """Whether the other sides of a finished episode's game are still playing it."""
        return any(
            outcome.first_tick in each.episodes.tracker.first_ticks(player)
            for each in self.by_brain.values()
            for player in self._begun_players
        )

    def _add_new_brains(self, tick: Tick) -> None:
        entries_by_brain = {**tick.endings, **tick.decisions}
        for brain in sorted(entries_by_brain.keys() - self.by_brain.keys()):
            behaviors = {each.behavior for each in (*self.by_brain, *entries_by_brain)}
            spec = entries_by_brain[brain].spec
            model = self._choose_model(brain, spec, behaviors)
            self.specs[brain] = spec
            self.tallies[brain] = ActionTally(spec.actions)
            self.sampled_tallies[brain] = ActionTally(spec.actions)
            is_counted = self._games_of is None or self._games_of == brain
            wanted = self._episodes if is_counted else 0
            episodes = CountedEpisodes(wanted, counts_groups=self._games_of is not None)
            self.by_brain[brain] = BrainEvaluation(
                model, AgentMemories(model.memory_size), episodes
            )

    def _act(self, player: Player, brain: Brain, entries: AgentSteps) -> Actions:
        self._check(entries)
        model, memories, episodes = self.by_brain[brain]
        episodes.add_decisions(player.number, entries, player.ticks)
        memory = memories.get(player.number, entries.agent)
        actions, memory = model.act(entries.observations, entries.action_mask, memory)
        if not np.isfinite(actions.continuous).all():
            raise SceneFaultError(f"{model.path} gave {brain.behavior!r} an action that is NaN.")
        memories.put(player.number, entries.agent, memory)
        agents = _agents(player, entries)
        self.tallies[brain].add(agents, actions)
        if model.sampled_choices is not None:
            sampled = actions._replace(discrete=model.sampled_choices.astype(np.int32))
            self.sampled_tallies[brain].add(range(len(agents)), sampled)
        return actions

    def _check(self, entries: AgentSteps) -> None:
        for description, invalid_rows in find_faults(entries):
            text = f"An agent of {entries.spec.name!r} {description}"
            if len(invalid_rows):
                raise SceneFaultError(f"{text}.")
            self.harmless_faults.setdefault(entries.spec.name, f"{text}, as its episode ended.")


def _agents(player: Player, entries: AgentSteps) -> list[tuple[int, int]]:
    return [(player.number, agent) for agent in entries.agent.tolist()]
