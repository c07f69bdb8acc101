"""Playing exported models for some episodes, with no learner."""

from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.protocol import Brain, Engine, Episode, Lesson, Notice
from trainer_service.core.seeds import derive_seed
from trainer_service.core.simulation import Actions, Entries, Tick
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES
from workers.envs.environment import PlayerLeftError, Setup
from workers.envs.player import Player, stop_players
from workers.envs.selector import WakeableSelector
from workers.evaluation.unity_model import UnityModel
from workers.plan import PlayerPlan
from workers.rollout.episodes import EpisodeTracker
from workers.rollout.memories import AgentMemories
from workers.rollout.validation import ObservationValidator

_IDLE_S = 0.1
_UNCOUNTED, _COUNTED = 0, 1  # They stand in an episode's `lesson`.


@dataclass
class _Side:
    """One brain. The episodes that count are the first to begin: the first to end are the short."""

    model: UnityModel
    memories: AgentMemories
    vacancies: int
    tally: EpisodeTracker = field(default_factory=EpisodeTracker)
    finished: list[Episode] = field(default_factory=list)
    counted: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    def decide(self, player: int, entries: Entries) -> Actions:
        known = self.tally.agents(player)
        newcomers = [agent for agent in entries.agent.tolist() if agent not in known]
        admitted = newcomers[: self.vacancies]
        self.counted[player].update(admitted)
        self.vacancies -= len(admitted)
        is_admitted = np.isin(entries.agent, admitted)
        for rows, mark in ((is_admitted, _COUNTED), (~is_admitted, _UNCOUNTED)):
            self.tally.add_decisions(player, entries.select(rows), mark)
        actions, memory = self.model.act(entries, self.memories.recall(player, entries.agent))
        self.memories.keep(player, entries.agent, memory)
        return actions

    def end(self, player: int, entries: Entries) -> None:
        self.tally.add_endings(player, entries)
        self.finished += [each for each in self.tally.drain() if each.lesson == _COUNTED]
        self.counted[player].difference_update(entries.agent.tolist())
        self.memories.forget(player, entries.agent)

    def cut(self, player: int) -> None:
        self.tally.abandon(player)
        self.vacancies += len(self.counted.pop(player, ()))
        self.memories.forget(player)


class Evaluator:
    """Steps some players until every team of every behaviour has played enough episodes."""

    def __init__(
        self,
        model_for: Callable[[BehaviorSpec], UnityModel],
        episodes: int,
        notify: Callable[[Notice], None],
    ) -> None:
        """Start knowing no behaviours.

        Args:
            model_for: Raises `CorralError` for a behaviour that has none.
            episodes: How many are enough.
            notify: Shows the user a line.
        """
        self._model_for, self._wanted, self._notify = model_for, episodes, notify
        self._sides, self._screen = dict[Brain, _Side](), ObservationValidator(notify)

    @property
    def episodes(self) -> dict[Brain, list[Episode]]:
        """Those that count and have finished."""
        return {brain: side.finished for brain, side in sorted(self._sides.items())}

    @property
    def models(self) -> dict[Brain, UnityModel]:
        """Who has played each."""
        return {brain: side.model for brain, side in self._sides.items()}

    def play(self, plan: PlayerPlan, engine: Engine, lesson: Lesson) -> Generator[None]:
        """Yield at every turn, until it is done or the Editor has left Play mode.

        Args:
            plan: How to start the players, with a seed.
            engine: For all of them.
            lesson: Their environment parameters.

        Raises:
            CorralError: A player cannot be run, or a behaviour has no model.
        """
        with ExitStack() as stack:
            doorbell, players = stack.enter_context(closing(WakeableSelector())), list[Player]()
            stack.callback(stop_players, players)
            stack.enter_context(suppress(PlayerLeftError))
            for number in range(plan.env.num_envs):
                seed = derive_seed(plan.env.seed, number)
                players.append(
                    Player(Setup(plan, number, seed, engine, doorbell, self._notify), lesson)
                )
            while not self._sides or any(
                len(s.finished) < self._wanted for s in self._sides.values()
            ):
                for player in players:
                    self._step(player, lesson)
                yield
                doorbell.wait(_IDLE_S)

    def _step(self, player: Player, lesson: Lesson) -> None:
        if player.poll(lesson, lambda _tick: None):
            for side in self._sides.values():
                side.cut(player.number)
        if (tick := player.tick) is None:
            return
        self._meet(tick)
        for brain, entries in tick.endings.items():
            self._sides[brain].end(player.number, self._screen(entries))
        actions = {
            brain: self._sides[brain].decide(player.number, self._screen(entries))
            for brain, entries in tick.decisions.items()
        }
        player.reply(actions, lesson)

    def _meet(self, tick: Tick) -> None:
        for brain, entries in (*tick.endings.items(), *tick.decisions.items()):
            if brain not in self._sides:
                model = self._model_for(entries.spec)
                model.check(entries.spec)
                self._warn_of_another_engine(model, entries.spec)
                self._sides[brain] = _Side(model, AgentMemories(model.memory_size), self._wanted)

    def _warn_of_another_engine(self, model: UnityModel, spec: BehaviorSpec) -> None:
        package = spec.package
        if package.version and model.engine and model.engine != package.engine:
            text = (
                f"{model.path} is played here as {ENGINE_NAMES[model.engine]} would. In this "
                f"build, which has package {package.version}, it will act wrongly. Export it again "
                f"with --engine {package.engine}."
            )
            self._notify(Notice(text, is_warning=True))
