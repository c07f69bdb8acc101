"""What each agent of one behaviour remembers from one decision to the next."""

from collections import defaultdict

import numpy as np

from trainer_service.core.arrays import Floats, Ints


class AgentMemories:
    """Memory lasts until its episode ends. New weights take it over as it is."""

    def __init__(self, size: int) -> None:
        """Start with no agents.

        Args:
            size: M, which is 0 for a policy without memory.
        """
        self.size, self._blank = size, np.zeros(size, np.float32)
        self._by_player: defaultdict[int, dict[int, Floats]] = defaultdict(dict)  # then by id

    def recall(self, player: int, agents: Ints) -> Floats:
        """Return some agents' memory, [R, M], which is zeros at an episode's first decision.

        Args:
            player: Whose agents they are.
            agents: Their ids.
        """
        known = self._by_player[player]
        return np.array([known.get(agent, self._blank) for agent in agents.tolist()])

    def keep(self, player: int, agents: Ints, memory: Floats) -> None:
        """Store some agents' memory.

        Args:
            player: Whose agents they are.
            agents: Their ids.
            memory: [R, M].
        """
        self._by_player[player].update(zip(agents.tolist(), memory, strict=True))

    def forget(self, player: int, agents: Ints | None = None) -> None:
        """Drop the memory of episodes that are over.

        Args:
            player: Whose agents they are.
            agents: Their ids, or None for all.
        """
        known = self._by_player[player]
        for agent in list(known) if agents is None else agents.tolist():
            known.pop(agent, None)
