"""Summing up how an agent uses its actions, in play or in a recording."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from trainer_service.core.arrays import Array
from trainer_service.core.simulation import Actions
from trainer_service.core.specs import ActionSpec


class ActionTally:
    """Totals over decisions, with K continuous actions, D branches and C choices in all."""

    def __init__(self, spec: ActionSpec) -> None:
        self.spec = spec
        self.decisions = 0
        self.choice_counts = np.zeros(spec.choices)
        self._offsets = np.cumsum([0, *spec.branch_sizes])[:-1]
        self._sums = np.zeros((2, spec.continuous_size))  # of the actions, and of their squares
        self._change_sums = np.zeros(spec.continuous_size + spec.branches)
        self._changes = 0
        self._previous: dict[Hashable, Array] = {}  # [K + D] by agent

    def add(self, agents: Sequence[Hashable], actions: Actions) -> None:
        """Record some decisions. If an agent has several, they must be in order."""
        continuous, discrete = actions
        self.decisions += len(agents)
        self._sums += continuous.sum(axis=0), np.square(continuous).sum(axis=0)
        np.add.at(self.choice_counts, discrete + self._offsets, 1)
        differences = []
        for agent, row in zip(agents, np.hstack(actions), strict=True):
            if agent in self._previous:
                differences.append(row - self._previous[agent])
            self._previous[agent] = row
        if differences:
            changes = np.abs(differences)
            branches = slice(self.spec.continuous_size, None)
            changes[:, branches] = changes[:, branches] > 0
            self._change_sums += changes.sum(axis=0)
            self._changes += len(changes)

    def end_episodes(self, agents: Iterable[Hashable]) -> None:
        for agent in agents:
            self._previous.pop(agent, None)

    def figures(self) -> dict[str, float]:
        """Return each action's figures, under labels such as `action 0: mean`."""
        means, squares = self._sums / max(1, self.decisions)
        deviations = np.sqrt((squares - means**2).clip(min=0))
        changes = iter(self._change_sums / max(1, self._changes))
        shares = iter(self.choice_counts / max(1, self.decisions))
        figures = {}
        for index in range(self.spec.continuous_size):
            figures[f"action {index}: mean"] = means[index]
            figures[f"action {index}: std"] = deviations[index]
            figures[f"action {index}: change per decision"] = next(changes)
        for branch, size in enumerate(self.spec.branch_sizes):
            for choice in range(size):
                figures[f"branch {branch}: share of choice {choice}"] = next(shares)
            figures[f"branch {branch}: change per decision"] = next(changes)
        return {label: float(value) for label, value in figures.items()}
