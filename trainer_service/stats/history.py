"""Recent summaries, for clients that poll and for checkpoints."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from trainer_service.core.stats.run_stats import Summary

MAX_SUMMARIES = 10_000


class History:
    """Counts all summaries, and keeps the most recent. `newest` has each behaviour's last."""

    def __init__(self, earlier: Iterable[Summary] = (), capacity: int = MAX_SUMMARIES) -> None:
        self._summaries: deque[Summary] = deque(maxlen=capacity)
        self._count = 0
        self.newest: dict[str, Summary] = {}
        for summary in earlier:
            self.add(summary)

    def add(self, summary: Summary) -> None:
        self._summaries.append(summary)
        self._count += 1
        self.newest[summary.behavior] = summary

    def of(self, behavior: str) -> list[Summary]:
        return [summary for summary in self._summaries if summary.behavior == behavior]

    def since(self, cursor: int | None) -> tuple[list[Summary], int]:
        """Return the summaries that a client lacks, oldest first, and its next cursor.

        Args:
            cursor: From the client's previous call. 0 asks for all summaries, and None for none.
        """
        missing = 0 if cursor is None else max(0, self._count - cursor)
        newest_first = list(islice(reversed(self._summaries), missing))
        return newest_first[::-1], self._count
