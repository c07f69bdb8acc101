"""Printing corral's log lines. Every command imports this module, so it must stay light."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from typing_extensions import override

from corral.runtime.run_log import PACKAGES
from corral.runtime.signals import StopRequest
from trainer_service.core.output.logs import printable
from trainer_service.core.output.output_thread import OutputThread

_EXIT_TIMEOUT_S = 3.0
_STDERR_TIMEOUT_S = 1.0
_STDERR_DESCRIPTOR = 2


class _LineHandler(logging.Handler):
    """Prints `[LEVEL] text`. With an output thread it never blocks, and may drop lines."""

    def __init__(self, *, to_stderr: bool = False, output: OutputThread | None = None) -> None:
        super().__init__()
        self._to_stderr = to_stderr
        self._output = output
        self._dropped = 0

    @override
    def emit(self, record: logging.LogRecord) -> None:
        line = printable(f"[{record.levelname}] {self.format(record)}")
        if self._output is None:
            self._print(line)
        elif self._output.is_full:
            self._dropped += 1
        else:
            if self._dropped:
                warning = f"{self._dropped:,} lines were left out while nothing read the output."
                line = f"[WARNING] {warning}\n{line}"
                self._dropped = 0
            self._output.post(self._print, line)

    def _print(self, line: str) -> None:
        # Look the stream up for each line, since rich replaces both streams while it shows bars.
        stream = sys.stderr if self._to_stderr else sys.stdout
        try:
            print(line, file=stream, flush=True)
        except OSError:
            # Ctrl-C also kills a `tee` that reads the output, and the run must still save.
            null_device = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_device, stream.fileno())


def show_logs(*, debug: bool = False, to_stderr: bool = False) -> None:
    """Print the log lines of corral, but not of libraries. `to_stderr` keeps stdout for results."""
    _set_handler(_LineHandler(to_stderr=to_stderr))
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG if debug else logging.INFO)


@contextmanager
def printing_in_background(stop: StopRequest) -> Iterator[OutputThread]:
    """Keep a run going while nobody reads stdout, as under `| less`, Ctrl-S or a stalled ssh.

    If stdout is still stalled at the end, this exits the process, which would otherwise hang in
    Python's final flush.
    """
    output = OutputThread("terminal")
    error = None
    _set_handler(_LineHandler(output=output))
    try:
        yield output
    except Exception as raised:
        error = raised
        raise
    finally:
        is_flushed = output.close(_EXIT_TIMEOUT_S)
        if is_flushed:
            _set_handler(_LineHandler())
        elif error:
            _exit_without_flushing(f"Error: {error}", exit_code=1)
        else:
            message = "Nothing read the output, so its last lines are left out."
            _exit_without_flushing(message, stop.exit_code)


def _exit_without_flushing(message: str, exit_code: int) -> NoReturn:
    stderr = OutputThread("stderr")  # Standard error may be stalled too.
    stderr.post(os.write, _STDERR_DESCRIPTOR, f"{printable(message)}\n".encode())
    stderr.close(_STDERR_TIMEOUT_S)
    os._exit(exit_code)


def _set_handler(handler: logging.Handler) -> None:
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
