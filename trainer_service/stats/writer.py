"""The interface of a destination for summaries."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from trainer_service.core.run_stats import Summary


class StatsWriter(Protocol):
    """Receives every behaviour's summaries, from several threads."""

    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        """Learn of a behaviour, before its first summary.

        Args:
            behavior: Its name.
            step: Where it starts, which is above 0 after a resume.
            settings_yaml: How it is trained.
        """
        return

    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        """Take one summary.

        Args:
            summary: The scalars.
            samples: The values behind those scalars that are also shown as histograms, by tag.
        """

    def close(self) -> None:
        """Finish writing."""
        return
