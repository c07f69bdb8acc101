"""Recent summaries, for clients that poll."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from typing_extensions import override

from trainer_service.core.run_stats import Summary
from trainer_service.stats.writer import StatsWriter


class History(StatsWriter):
    """Numbers the summaries and keeps the newest."""

    def __init__(self, earlier: Iterable[Summary] = (), capacity: int = 10_000) -> None:
        """Start with what a resumed run had.

        Args:
            earlier: Its summaries, in any order.
            capacity: How many summaries to keep.
        """
        self._lock = threading.Lock()
        self._summaries: deque[Summary] = deque(maxlen=capacity)
        self._written = 0
        self._newest: dict[str, Summary] = {}
        for summary in sorted(earlier, key=lambda summary: summary.elapsed_s):
            self.write(summary, {})

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        with self._lock:
            self._summaries.append(summary)
            self._written += 1
            self._newest[summary.behavior] = summary

    def newest(self) -> dict[str, Summary]:
        """Return each behaviour's last summary."""
        with self._lock:
            return dict(self._newest)

    def of(self, behavior: str) -> list[Summary]:
        """Return a behaviour's summaries, oldest first.

        Args:
            behavior: Its name.
        """
        with self._lock:
            return [summary for summary in self._summaries if summary.behavior == behavior]

    def since(self, cursor: int | None) -> tuple[list[Summary], int]:
        """Return the summaries that a client lacks, and its next cursor.

        Args:
            cursor: From its previous call, 0 for all that are kept, or None for none.
        """
        with self._lock:
            missing = 0 if cursor is None else max(0, self._written - cursor)
            return list(islice(reversed(self._summaries), missing))[::-1], self._written
