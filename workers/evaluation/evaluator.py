"""Playing exported models for some episodes, with no learner."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.protocol import Brain, Engine, Episode, Lesson, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES
from workers.envs.environment import PlayerLeftError, PlayerSetup
from workers.envs.player import Player, stop_players
from workers.envs.selector import WakeableSelector
from workers.evaluation.unity_model import UnityModel
from workers.plan import PlayerHistory, PlayerPlan
from workers.rollout.episodes import AgentMemories, EpisodeTracker
from workers.rollout.validation import ObservationValidator

_POLL_INTERVAL_S = 0.1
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
    """Steps some players until every team of every behaviour has played enough episodes."""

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
        """Whether every brain seen so far has finished enough episodes."""
        return all(len(state.finished) >= self._episode_count for state in self.by_brain.values())

    def play(self, plan: PlayerPlan, engine: Engine, lesson: Lesson) -> Generator[None]:
        """Play until done or until the Editor leaves Play mode, yielding at every iteration.

        `plan.env.seed` must be set. `lesson` gives the environment parameters.

        Raises:
            CorralError: A player cannot be run, or a behaviour has no model.
        """
        with ExitStack() as stack:
            selector, players = stack.enter_context(closing(WakeableSelector())), list[Player]()
            stack.callback(stop_players, players)
            stack.enter_context(suppress(PlayerLeftError))
            for number in range(plan.env.num_envs):
                seed = derive_seed(plan.env.seed, number)
                setup = PlayerSetup(plan, number, seed, engine, selector, self._notify)
                players.append(Player(setup, lesson, PlayerHistory()))
            while not (self.by_brain and self.is_complete):
                for player in players:
                    self._step(player, lesson)
                yield
                selector.wait(_POLL_INTERVAL_S)

    def _step(self, player: Player, lesson: Lesson) -> None:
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
