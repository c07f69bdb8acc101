"""A worker's side of back-pressure."""

from collections import deque

# A quarter at a time keeps acknowledgements on their way over a slow link. But a message costs both
# ends about a millisecond, so a worker that would send them faster than this sends halves.
_LEAST_GAP_S = 0.01


class SendWindow:
    """Counts the steps of one behaviour that the learner has not acknowledged."""

    def __init__(self, players: int) -> None:
        """Start with nothing sent.

        Args:
            players: How many the worker hosts.
        """
        self.granted_steps = 0
        self._players = players
        self._largest_message = 1
        self._in_flight: deque[int] = deque()  # the steps of each fragment
        self._acknowledged = 0

    @property
    def steps(self) -> int:
        """Its size: what the learner grants, but at least one message from each player."""
        return max(self.granted_steps, self._players * self._largest_message)

    def fragment_steps(self, unsent_s: float) -> int:
        """Say how many steps are worth sending.

        Args:
            unsent_s: How long ago the last ones were sent.
        """
        return -(-self.steps // (4 if unsent_s >= _LEAST_GAP_S else 2))

    @property
    def is_settled(self) -> bool:
        """Whether all that was sent has been acknowledged."""
        return not self._in_flight

    def is_full(self, unsent_steps: int) -> bool:
        """Say whether the worker must wait.

        Args:
            unsent_steps: Those that it has recorded since it last sent.
        """
        return sum(self._in_flight) + unsent_steps >= self.steps

    def note_message(self, decisions: int) -> None:
        """Learn how large a player's messages can be.

        Args:
            decisions: How many one of them asked for.
        """
        self._largest_message = max(self._largest_message, decisions)

    def note_sent(self, steps: int) -> None:
        """Count a fragment as in flight.

        Args:
            steps: How many decisions it holds.
        """
        self._in_flight.append(steps)

    def acknowledge(self, fragments: int) -> None:
        """Release what the learner has taken.

        Args:
            fragments: How many it has taken in all.
        """
        for _ in range(fragments - self._acknowledged):
            self._in_flight.popleft()
        self._acknowledged = fragments
