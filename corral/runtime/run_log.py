"""Keeping the learner's own log lines in the run's folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from typing_extensions import override

from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import printable
from trainer_service.core.output.output_thread import OutputThread
from workers.envs.log_file import LogFile

PACKAGES = ("corral", "trainer_service", "workers")
_CLOSE_TIMEOUT_S = 10.0


class _Appender(logging.Handler):
    """Opens the file for each line, since the file may be deleted, and ignores failed writes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))
        self._log = LogFile(path)
        self.thread = OutputThread("log file")

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.thread.post(self._append, printable(self.format(record)))

    def _append(self, line: str) -> None:
        self._log.trim()
        path = self._log.path
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(line + "\n")


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Append corral's log lines to a file, and the error that ends the run."""
    handler = _Appender(path)
    loggers = [logging.getLogger(package) for package in PACKAGES]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        # Only the file gets this record, since the caller shows the error in its own way.
        is_expected = isinstance(error, CorralError)
        traceback = None if is_expected else (type(error), error, error.__traceback__)
        record = logging.LogRecord(
            "corral", logging.ERROR, pathname="", lineno=0, msg=error, args=None, exc_info=traceback
        )
        handler.handle(record)
        raise
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.thread.close(_CLOSE_TIMEOUT_S)
