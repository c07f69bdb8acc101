"""A run in a process of its own, so that several can go on beside a script or a notebook.

The child reads a `RunRequest` and the parent's `sys.path` from the first line of standard input,
and writes lines of `_Message` to standard output. At any further input or its end, it saves and
exits, so no run outlives its parent.

Threads: in the parent, one thread reads the messages and alone writes the attributes, under
`_changed`.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from corral.runtime.launch import launch
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from corral.runtime.run_log import PACKAGES
from corral.runtime.signals import catch_signals
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.output.output_thread import OutputThread
from trainer_service.core.stats.run_stats import RunStats, Summary
from workers.envs.supervision import OWN_SESSION, describe_exit

_FLUSH_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class _Message:
    """Any one of: stats with the summaries since the last, a log line, or an error."""

    stats: RunStats | None = None
    is_final: bool = False
    log: tuple[str, int, str] | None = None  # the logger's name, the level and the text
    error: str | None = None


_MESSAGE = TypeAdapter(_Message)


class RunProcess:
    """Starts a run, and keeps its latest statistics.

    Attributes:
        stats: The latest statistics, without a history. None until the learner has started.
        summaries: Every summary so far.
        is_over: Whether the process has exited.
    """

    def __init__(
        self,
        request: RunRequest,
        environ: Mapping[str, str],
        folder: Path | None = None,
        show: Callable[[RunStats], None] = lambda _stats: None,
        *,
        forwards_logs: bool = True,
    ) -> None:
        """Start the process in the working folder, or else in `folder`, without waiting for it."""
        self.stats: RunStats | None = None
        self.summaries: list[Summary] = []
        self.is_over = False
        self._error: str | None = None
        self._changed = threading.Condition()
        self._show = show
        self._forwards_logs = forwards_logs
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={
                "GRPC_VERBOSITY": "NONE",
                **environ,
                plugins.TRUST_VARIABLE: ",".join(plugins.trusted()),
            },
            **OWN_SESSION,
        )
        assert self._process.stdin is not None
        self._process.stdin.write(_encode_first_line(request))
        self._process.stdin.flush()
        threading.Thread(target=self._read, name="run process", daemon=True).start()

    def request_stop(self) -> None:
        assert self._process.stdin is not None
        # Closing alone would not do, since a forked child of the script holds the pipe too.
        with suppress(OSError, ValueError), self._process.stdin as pipe:
            pipe.write(b"\n")

    def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait for a condition or the run's end. Return False if the time ran out first."""
        deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        with self._changed:
            while not (self.is_over or condition()):
                left_s = deadline_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, 0.2))  # On Windows, Ctrl-C cannot end a wait.
        return True

    def check(self) -> None:
        """Raise `CorralError` if the run has failed."""
        if self.is_over and self._error is not None:
            raise CorralError(self._error)

    def _read(self) -> None:
        assert self._process.stdout is not None
        has_finished = False
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # A Python start-up hook may print.
                    message = _MESSAGE.validate_python(json.loads(line))
                    self._handle(message)
                    has_finished |= message.is_final
        code = self._process.wait()
        self.request_stop()
        with self._changed:
            if not has_finished:
                self._error = self._error or f"The run's process {describe_exit(code)}."
            self.is_over = True
            self._changed.notify_all()

    def _handle(self, message: _Message) -> None:
        if message.log and self._forwards_logs:
            name, level, text = message.log
            logging.getLogger(name).log(level, "%s", text)
        with self._changed:
            self._error = message.error or self._error
            if message.stats:
                self.summaries += message.stats.history
                self.stats = replace(message.stats, history=[])
            self._changed.notify_all()
        if message.stats:
            self._show(message.stats)


class _Sender(logging.Handler):
    """Writes messages on a thread of its own, so that a parent that is busy holds nothing up."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self.thread = OutputThread("parent")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(_Message(log=(record.name, record.levelno, self.format(record))))

    def send(self, message: _Message) -> None:
        self.thread.post(self._write, message)

    def _write(self, message: _Message) -> None:
        with suppress(OSError):  # The parent has died, which closes standard input too.
            self._pipe.write(json.dumps(_MESSAGE.dump_python(message)) + "\n")


def _send_logs(sender: _Sender, *, debug: bool) -> None:
    for package in PACKAGES:
        logger = logging.getLogger(package)
        logger.handlers = [sender]
        logger.propagate = False
        logger.setLevel(logging.DEBUG if debug else logging.INFO)


def _encode_first_line(request: RunRequest) -> bytes:
    fields = {
        "config": request.config,
        "assignments": request.assignments,
        "options": request.options,
        "sys_path": sys.path,
    }
    return json.dumps(fields, default=str).encode() + b"\n"


def _decode_first_line(line: bytes) -> tuple[RunRequest, list[str]]:
    """Return the request and the parent's `sys.path`."""
    fields = json.loads(line)
    config = fields["config"]
    if isinstance(config, str):
        config = Path(config)
    assignments = [each if isinstance(each, str) else tuple(each) for each in fields["assignments"]]
    return RunRequest.from_flags(config, assignments, fields["options"]), fields["sys_path"]


def _main() -> None:
    # On Windows, a blocked read of standard input would hang every child that inherits it.
    parent_pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    request, parents_path = _decode_first_line(parent_pipe.readline())
    sender = _Sender()
    for folder in parents_path:  # A plugin may lie beside the script.
        plugins.search_folder(Path(folder))
    cursors: dict[str, int] = {}

    def send_stats(stats: RunStats, *, is_final: bool = False) -> None:
        if is_final:  # The final stats have the whole history.
            unsent = stats.cursor - cursors.get(stats.run_id, 0)
            first_unsent = max(0, len(stats.history) - unsent)
            stats = replace(stats, history=stats.history[first_unsent:])
        cursors[stats.run_id] = stats.cursor
        sender.send(_Message(stats, is_final))

    with catch_signals() as stop:

        def watch_parent() -> None:
            parent_pipe.read(1)
            stop.received = stop.received or signal.SIGINT

        threading.Thread(target=watch_parent, daemon=True).start()
        try:
            logging.disable()  # The parent has resolved the request too, and shown its warnings.
            spec = resolve_run_spec(request, os.environ)
            logging.disable(logging.NOTSET)
            _send_logs(sender, debug="debug" in request.options)
            final_stats = launch(spec, stop, send_stats)
            send_stats(final_stats, is_final=True)
        except (CorralError, OSError) as error:
            sender.send(_Message(error=str(error)))
        except Exception:
            sender.send(_Message(error=f"The run failed unexpectedly.\n{traceback.format_exc()}"))
        sender.thread.close(_FLUSH_TIMEOUT_S)


if __name__ == "__main__":
    _main()
