"""A worker's side of back-pressure."""

import math
from collections import deque

from trainer_service.core.protocol import SEND_INTERVAL_S

# Sending a quarter of the window at a time keeps acknowledgements flowing over a slow link. But a
# message costs both ends about 1 ms, so a worker sends halves if quarters would come this often.
_MIN_SEND_INTERVAL_S = 0.01


class SendWindow:
    """Counts the steps of one behaviour that the learner has not acknowledged."""

    def __init__(self, players: int) -> None:
        self.granted_steps = 0
        self.send_interval_s = SEND_INTERVAL_S
        self._players = players
        self._largest_message = 1
        self._in_flight: deque[int] = deque()  # the steps of each fragment
        self._acknowledged = 0

    @property
    def steps(self) -> int:
        """The window's size: the learner's grant, but at least one message from each player."""
        return max(self.granted_steps, self._players * self._largest_message)

    def fragment_steps(self, unsent_s: float) -> int:
        """Return how many steps make a fragment, `unsent_s` after the last one was sent."""
        parts = 4 if unsent_s >= _MIN_SEND_INTERVAL_S else 2
        return math.ceil(self.steps / parts)

    @property
    def is_all_acknowledged(self) -> bool:
        return not self._in_flight

    def is_full(self, unsent_steps: int) -> bool:
        """Return whether the steps in flight and the unsent steps together fill the window."""
        return sum(self._in_flight) + unsent_steps >= self.steps

    def record_message_size(self, decisions: int) -> None:
        """Track the largest number of decisions in one message from a player."""
        self._largest_message = max(self._largest_message, decisions)

    def record_sent(self, steps: int) -> None:
        """Count a fragment of `steps` decisions as in flight."""
        self._in_flight.append(steps)

    def acknowledge(self, fragments: int) -> None:
        """Release acknowledged fragments. `fragments` is the total over the whole stream."""
        for _ in range(fragments - self._acknowledged):
            self._in_flight.popleft()
        self._acknowledged = fragments
