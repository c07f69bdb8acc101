"""Finding out what a scene holds, by playing it with random actions."""

from dataclasses import dataclass, field

import numpy as np

from trainer_service.core.protocol import Lesson
from trainer_service.core.simulation import Actions, AgentSteps, Tick
from trainer_service.core.specs import BehaviorSpec
from workers.envs.player import Player


@dataclass
class SeenBehavior:
    """What has been seen of one behaviour."""

    spec: BehaviorSpec
    teams: set[int] = field(default_factory=set)
    has_groups: bool = False


class Survey:
    """Records each behaviour that asks for a decision, by name."""

    def __init__(self, seed: int) -> None:
        self.behaviors: dict[str, SeenBehavior] = {}
        self._rng = np.random.default_rng(seed)
        self.ticks = 0

    def step(self, player: Player, tick: Tick, lesson: Lesson) -> None:
        """Record a player's tick, and answer it with random actions."""
        self.ticks += 1
        for brain, entries in tick.decisions.items():
            seen = self.behaviors.setdefault(brain.behavior, SeenBehavior(entries.spec))
            seen.teams.add(brain.team)
            if entries.group.any():
                seen.has_groups = True
        actions = {brain: self._act(entries) for brain, entries in tick.decisions.items()}
        player.reply(actions, lesson)

    def _act(self, entries: AgentSteps) -> Actions:
        actions = entries.spec.actions
        rows = len(entries)
        continuous = self._rng.uniform(-1, 1, (rows, actions.continuous_size)).astype(np.float32)
        # The mask adds 1 to each allowed choice, so a branch's highest score is an allowed choice.
        scores = self._rng.random(entries.action_mask.shape) + entries.action_mask
        discrete = np.zeros((rows, actions.branches), np.int32)
        by_branch = np.split(scores, np.cumsum(actions.branch_sizes), axis=1)
        for branch, branch_scores in enumerate(by_branch):
            if branch_scores.size:
                discrete[:, branch] = branch_scores.argmax(axis=1)
        return Actions(continuous, discrete)
