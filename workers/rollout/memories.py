"""Each agent's recurrent memory."""

from collections import defaultdict

import numpy as np

from trainer_service.core.arrays import Floats, Ints


class AgentMemories:
    """Each agent's recurrent memory, which lasts until its episode ends, across new weights.

    `size` is M, which is 0 for a policy without memory.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._zeros = np.zeros(size, np.float32)
        self._by_player: defaultdict[int, dict[int, Floats]] = defaultdict(dict)  # then by agent

    def get(self, player: int, agents: Ints) -> Floats:
        """Return the agents' memory, [R, M], which is zeros at an episode's first decision."""
        by_agent = self._by_player[player]
        return np.array([by_agent.get(agent, self._zeros) for agent in agents.tolist()])

    def put(self, player: int, agents: Ints, memory: Floats) -> None:
        """Store the agents' memory, [R, M]."""
        self._by_player[player].update(zip(agents.tolist(), memory, strict=True))

    def forget(self, player: int, agents: Ints | None = None) -> None:
        """Drop the memory of the given agents, or of all the player's agents."""
        by_agent = self._by_player[player]
        if agents is None:
            by_agent.clear()
            return
        for agent in agents.tolist():
            by_agent.pop(agent, None)
