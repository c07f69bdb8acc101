"""One run to watch: through its learner while it is live, and through its files afterwards.

Every method blocks, and may be called from any thread.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corral.client import CallTimeoutError, Client, NoAnswerError
from corral.results.curves import Curve, Curves
from trainer_service.core.episode_stats import CUMULATIVE_REWARD, ELO, GROUP_REWARD
from trainer_service.core.errors import CorralError
from trainer_service.core.run_stats import RunStats
from trainer_service.runs import mlagents
from trainer_service.runs.file_names import behavior_name, current_model, escape, list_files
from trainer_service.runs.run_folder import RunFolder
from trainer_service.saving.status_files import read_last_error, read_last_stats
from workers.envs.log_file import read_player_logs

LIVE_STATES = ("training", "paused", "waiting", "inference", "stopping")
_SCORE_TAGS = (CUMULATIVE_REWARD, GROUP_REWARD, ELO)
_FRESH_S = 0.5  # However many pages are open, a learner is asked no more often.
_RETRY_S = 3.0  # A learner that does not answer costs a whole timeout.
_LOG_RECORD, _LOG_TAIL_BYTES = re.compile(r"^[-\d]+ [:,\d]+ \[(\w+)\] ", re.MULTILINE), 1 << 16

Connect = Callable[[str | Path], Client]


class RunStatus(NamedTuple):
    """How a run stands.

    Attributes:
        state: That of `RunStats`, or `starting`, `disconnected`, `ML-Agents` or `unreadable`.
        stats: The last that are known.
        problem: Why it has failed, or cannot be reached or read.
    """

    state: str
    stats: RunStats | None = None
    problem: str = ""

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES


class RunSource:
    """A run's folder, or a learner's address.

    Attributes:
        folder: None for an address.
    """

    def __init__(self, name: str, location: str | Path, connect: Connect) -> None:
        self.name, self._location, self._connect = name, location, connect
        self.folder = RunFolder.at(location) if isinstance(location, Path) else None
        self._lock, self._curves_lock = threading.RLock(), threading.Lock()
        self._client: Client | None = None
        self._status, self._due_s = RunStatus("starting"), 0.0
        self._stamp: tuple[int, ...] = ()  # of the files that `_status` was read from
        self._curves, self._scores, self._cursor = Curves(), Curves(_SCORE_TAGS), 0

    def status(self, *, is_urgent: bool = False) -> RunStatus:
        with self._lock:
            if is_urgent or time.monotonic() >= self._due_s:
                self._status = self._read_status()
                delay_s = _RETRY_S if self._status.state == "disconnected" else _FRESH_S
                self._due_s = time.monotonic() + delay_s
            return self._status

    def client(self) -> Client:
        """Return the shared client of the live run, or raise `CorralError`."""
        with self._lock:
            self._client = self._client or self.connect()
            return self._client

    def connect(self) -> Client:
        """Return a new client of the live run, or raise `CorralError`."""
        return self._connect(self._location)

    def whole_folder(self) -> RunFolder:
        """Return the folder as it is now, or raise `CorralError` unless all of it may be read."""
        if self.folder is None:
            raise CorralError("only a run's folder has its settings.")
        for file in list_files(self.folder.path):
            self._own_file(self.folder.path / file)
        return RunFolder.at(self.folder.path)

    def curves(self, *, only_scores: bool = False) -> Mapping[tuple[str, str], Curve]:
        """Return the curves by behaviour and tag, or raise `CorralError` if they are damaged."""
        if self.folder is None:
            return self._curves.by_key
        with self._curves_lock:
            curves = self._scores if only_scores else self._curves
            curves.read_new_rows(self._own_file(self.folder.stats_csv))
            return curves.by_key

    def forget_curves(self) -> None:
        """Free the memory of those that can be read again."""
        if self.folder is not None:
            self._curves = Curves()

    def model(self, behavior: str, *, best: bool) -> tuple[str, bytes]:
        """Return a model's file name and content, or raise `CorralError` if there is none."""
        if self.status().is_live:
            with tempfile.TemporaryDirectory(prefix="corral-") as scratch, self.connect() as client:
                paths = client.pull(scratch, best=best)
                stems = {path.stem.removesuffix("-best" * best): path for path in paths}
                names = {behavior_name(stem): path for stem, path in stems.items()}
                if path := stems.get(escape(behavior), names.get(behavior)):
                    return path.name, path.read_bytes()
        elif self.folder and behavior in (stored := RunFolder.at(self.folder.path)).stems:
            with suppress(OSError):
                path = stored.model(behavior, best=best)
                return path.name, self._own_file(current_model(path)).read_bytes()
        raise CorralError(f"{behavior} has no {'best ' * best}model yet.")

    def stored_players(self) -> list[int]:
        """List the players that have logs in the run's folder."""
        logs = self.folder.logs.glob("Player-*.log") if self.folder else ()
        return sorted(
            {int(number) for log in logs if (number := log.stem.split("-")[1]).isdecimal()}
        )

    def stored_log(self, player: int) -> str:
        assert self.folder is not None
        return read_player_logs(self._own_file(self.folder.logs), player)

    def _own_file(self, path: Path) -> Path:
        assert self.folder is not None
        if not Path(os.path.realpath(path)).is_relative_to(self.folder.path):
            raise CorralError(f"{path.name} is a link that leads out of the run's folder.")
        return path

    def _read_status(self) -> RunStatus:
        try:
            if self.folder is None or self.folder.live_address():
                return self._ask_learner()
            self._disconnect()
            return self._read_folder(self.folder)
        except (CorralError, OSError, ValueError) as error:
            return RunStatus("unreadable", problem=str(error))

    def _ask_learner(self) -> RunStatus:
        self._stamp = ()
        try:
            stats = self.client().stats(None if self.folder else self._cursor)
        except CorralError as error:
            self._disconnect()
            problem = str(error)
            if isinstance(error, CallTimeoutError):
                problem = "It does not answer in time. It may be frozen, or its network down."
            elif isinstance(error, NoAnswerError) and self.folder is None:
                problem = f"No run answers at {self._location}. It may have ended."
            return RunStatus("disconnected", self._status.stats, problem)
        if self.folder is None:
            if self._cursor == 0:  # A resumed learner sends its whole history again.
                self._curves = Curves()
            self._curves.add_summaries(stats.history)
            self._cursor = stats.cursor
        return RunStatus(stats.state, stats)

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.close()
        self._client, self._cursor = None, 0

    def _read_folder(self, folder: RunFolder) -> RunStatus:
        files = [self._own_file(path) for path in (folder.stats, folder.result) if path.exists()]
        stamp = tuple(path.stat().st_mtime_ns for path in files)
        if stamp and stamp == self._stamp:
            return self._status
        if folder.stats.exists():
            stats = read_last_stats(folder)
            self._stamp = stamp
            return RunStatus(stats.state, stats, read_last_error(folder))
        metadata = mlagents.read_status(folder.path).get("metadata", {})
        if mlagents.find_checkpoints(folder.path) or "mlagents_version" in metadata:
            return RunStatus(
                "ML-Agents", problem="A run of ML-Agents. corral train --resume continues it."
            )
        if not (folder.logs.is_dir() or folder.configuration.exists()):
            problem = "is not a run" if folder.path.exists() else "has been moved or deleted"
            return RunStatus("unreadable", problem=f"This folder {problem}.")
        if (folder.logs / "owner").exists() and folder.lease.is_taken():
            return RunStatus("starting")
        if error := _read_final_error(self._own_file(folder.learner_log)):
            return RunStatus("failed", problem=error)
        state = "killed" if folder.address.exists() else "unreadable"
        return RunStatus(state, problem="It has saved no statistics. See its run_logs/learner.log.")


def _read_final_error(log: Path) -> str:
    """Return the error with which a learner's log ends, if it does."""
    with suppress(OSError, ValueError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        *_, level, message = _LOG_RECORD.split(file.read().decode(errors="replace"))
        return message.strip() if level == "ERROR" else ""
    return ""
