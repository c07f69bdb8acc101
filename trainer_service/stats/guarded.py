"""Stats writers whose faults must not cost a run, which is all of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typing_extensions import override

from trainer_service.core import plugins
from trainer_service.core.logs import Throttle
from trainer_service.core.run_stats import Summary
from trainer_service.stats.writer import StatsWriter

log = logging.getLogger(__name__)


def load_writers(wanted: Mapping[str, Mapping[str, Any]], folder: Path) -> list[StatsWriter]:
    """Make the writers that the configuration names.

    Args:
        wanted: `stats_writers`: each one's options, by its name.
        folder: The run's.

    Raises:
        CorralError: One is not installed, or cannot be made.
    """
    kind = plugins.STATS_WRITERS
    return [
        GuardedWriter(kind.make(name, folder, **options), name) for name, options in wanted.items()
    ]


class GuardedWriter(StatsWriter):
    """Turns another writer's exceptions into warnings."""

    def __init__(self, inner: StatsWriter, name: str = "") -> None:
        """Wrap a writer.

        Args:
            inner: Any writer.
            name: For the warnings, if not that of its class.
        """
        self._name, self._inner, self._throttle = name or type(inner).__name__, inner, Throttle()

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        with self._forgiving():
            self._inner.begin(behavior, step, settings_yaml)

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        with self._forgiving():
            self._inner.write(summary, samples)

    @override
    def close(self) -> None:
        with self._forgiving():
            self._inner.close()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._throttle.is_due():
                log.warning("The stats writer %r failed: %r. Training goes on.", self._name, error)
                log.debug("It failed here.", exc_info=True)
