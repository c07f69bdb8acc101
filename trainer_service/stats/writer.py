"""The interface of a stats writer, and wrappers that keep a writer from harming the run."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from typing_extensions import override

from trainer_service.core import plugins
from trainer_service.core.output.logs import Throttle
from trainer_service.core.output.output_thread import OutputThread
from trainer_service.core.stats.run_stats import Summary

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 60.0
_CLOSE_TIMEOUT_AFTER_SIGNAL_S = 3.0


class StatsWriter(Protocol):
    """Receives every behaviour's summaries, one call at a time."""

    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        """Start a behaviour, before its first summary. The step is above 0 after a resume."""
        return

    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        """Write one summary. The samples are the values behind each histogram, by tag."""

    def close(self) -> None:
        return


class GuardedWriter(StatsWriter):
    """Turns another writer's exceptions into warnings."""

    def __init__(self, inner: StatsWriter, name: str = "") -> None:
        self._name = name or type(inner).__name__
        self._inner = inner
        self._throttle = Throttle()

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        with self._warning_of_errors():
            self._inner.begin(behavior, step, settings_yaml)

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        with self._warning_of_errors():
            self._inner.write(summary, samples)

    @override
    def close(self) -> None:
        with self._warning_of_errors():
            self._inner.close()

    @contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._throttle.is_due():
                log.warning("The stats writer %r failed: %r. Training goes on.", self._name, error)
                log.debug("The stats writer %r failed here.", self._name, exc_info=True)


class PluginWriter(StatsWriter):
    """Runs a plugin's writer on a thread of its own, and drops summaries if it falls far behind."""

    def __init__(
        self, name: str, folder: Path, options: Mapping[str, Any], was_signalled: Callable[[], bool]
    ) -> None:
        """Load the plugin, or raise `CorralError`.

        Args:
            was_signalled: Whether Ctrl-C or SIGTERM has come, which shortens the wait in `close`.
        """
        self._inner = GuardedWriter(plugins.STATS_WRITERS.make(name, folder, **options), name)
        self._name = name
        self._was_signalled = was_signalled
        self._throttle = Throttle()
        self._thread = OutputThread(f"stats writer {name}")

    @override
    def begin(self, behavior: str, step: int, settings_yaml: str) -> None:
        self._thread.post(self._inner.begin, behavior, step, settings_yaml)

    @override
    def write(self, summary: Summary, samples: Mapping[str, Sequence[float]]) -> None:
        if not self._thread.is_full:
            self._thread.post(self._inner.write, summary, samples)
        elif self._throttle.is_due():
            log.warning("The stats writer %r is too slow, and misses summaries.", self._name)

    @override
    def close(self) -> None:
        self._thread.post(self._inner.close)
        began_s = time.monotonic()
        while not self._thread.close(timeout_s=0.1):
            limit_s = _CLOSE_TIMEOUT_AFTER_SIGNAL_S if self._was_signalled() else _CLOSE_TIMEOUT_S
            if time.monotonic() - began_s > limit_s:
                log.warning("The stats writer %r has not finished, and is abandoned.", self._name)
                return
