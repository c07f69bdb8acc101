"""Playing exported models for some episodes, with no learner."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.protocol import Brain, Episode, Lesson, Notice
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES
from workers.envs.player import Player
from workers.evaluation.unity_model import UnityModel
from workers.rollout.episodes import AgentMemories, EpisodeTracker
from workers.rollout.validation import ObservationValidator

_UNCOUNTED, _COUNTED = 0, 1  # Marks, stored in `Episode.lesson`.


@dataclass
class BrainEvaluation:
    """One brain's model, and its counted episodes that have finished.

    The episodes that count are the first to begin, since the first to end would be the shortest.
    """

    model: UnityModel
    memories: AgentMemories
    episodes_to_start: int
    tracker: EpisodeTracker = field(default_factory=EpisodeTracker)
    finished: list[Episode] = field(default_factory=list)
    counted: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    def act(self, player: int, entries: AgentSteps) -> Actions:
        active_agents = self.tracker.agents(player)
        starting = [agent for agent in entries.agent.tolist() if agent not in active_agents]
        to_count = starting[: self.episodes_to_start]
        self.counted[player].update(to_count)
        self.episodes_to_start -= len(to_count)
        is_counted = np.isin(entries.agent, to_count)
        for rows, mark in ((is_counted, _COUNTED), (~is_counted, _UNCOUNTED)):
            self.tracker.add_decisions(player, entries.select(rows), mark)
        actions, memory = self.model.act(entries, self.memories.get(player, entries.agent))
        self.memories.put(player, entries.agent, memory)
        return actions

    def end_episodes(self, player: int, entries: AgentSteps) -> None:
        self.tracker.add_endings(player, entries)
        self.finished += [each for each in self.tracker.drain() if each.lesson == _COUNTED]
        self.counted[player].difference_update(entries.agent.tolist())
        self.memories.forget(player, entries.agent)

    def cut(self, player: int) -> None:
        self.tracker.abandon(player)
        self.episodes_to_start += len(self.counted.pop(player, ()))
        self.memories.forget(player)


class Evaluator:
    """Plays the models, and counts the episodes of every team of every behaviour."""

    def __init__(
        self,
        model_for: Callable[[BehaviorSpec], UnityModel],
        episodes: int,
        notify: Callable[[Notice], None],
    ) -> None:
        """Set up the evaluation.

        Args:
            model_for: Raises `CorralError` for a behaviour that has no model.
            episodes: The number of episodes for each brain.
        """
        self._model_for, self._episode_count, self._notify = model_for, episodes, notify
        self.by_brain: dict[Brain, BrainEvaluation] = {}
        self._validate = ObservationValidator(notify)

    @property
    def is_complete(self) -> bool:
        """Whether every brain seen so far, and at least one, has finished enough episodes."""
        counts = [len(state.finished) for state in self.by_brain.values()]
        return min(counts, default=0) >= self._episode_count

    def step(self, player: Player, lesson: Lesson) -> None:
        """Answer a player's tick, or raise `CorralError` if a behaviour has no model."""
        if player.poll(lesson, lambda _tick: None):
            for state in self.by_brain.values():
                state.cut(player.number)
        if (tick := player.tick) is None:
            return
        self._add_new_brains(tick)
        for brain, entries in tick.endings.items():
            self.by_brain[brain].end_episodes(player.number, self._validate(entries))
        actions = {
            brain: self.by_brain[brain].act(player.number, self._validate(entries))
            for brain, entries in tick.decisions.items()
        }
        player.reply(actions, lesson)

    def _add_new_brains(self, tick: Tick) -> None:
        for brain, entries in (*tick.endings.items(), *tick.decisions.items()):
            if brain not in self.by_brain:
                model = self._model_for(entries.spec)
                model.check(entries.spec)
                self._warn_of_engine_mismatch(model, entries.spec)
                memories = AgentMemories(model.memory_size)
                self.by_brain[brain] = BrainEvaluation(model, memories, self._episode_count)

    def _warn_of_engine_mismatch(self, model: UnityModel, spec: BehaviorSpec) -> None:
        package = spec.package
        if package.version and model.engine and model.engine != package.engine:
            text = (
                f"{model.path} is played here as {ENGINE_NAMES[model.engine]} would. In this "
                f"build, which has package {package.version}, it will act wrongly. Export it again "
                f"with --engine {package.engine}."
            )
            self._notify(Notice(text, is_warning=True))
