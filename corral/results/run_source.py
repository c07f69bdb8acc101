"""One run to watch: through its learner while it is live, and through its files afterwards.

Every method blocks, and may be called from any thread.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from corral.client import CallTimeoutError, Client, NoAnswerError
from corral.results.curve_stats import OUTLINE_TAGS, bring_up_to_date, stats_of_curves
from corral.results.curves import Curve, Curves, NoCurvesError
from corral.results.event_files import EventCurves, join_curves
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.runs.stored_run import CheckedSettings, RunStatus, StoredRun, behavior_name
from workers.envs.log_file import crash_log, read_player_logs

_FRESH_S = 0.5  # However many pages are open, a learner is asked no more often.
_RETRY_S = 3.0  # A learner that does not answer costs a whole timeout.

Connect = Callable[[str | Path], Client]


class RunSource:
    """A run's folder, or a learner's address.

    Attributes:
        folder: None for an address.
    """

    def __init__(self, name: str, location: str | Path, connect: Connect) -> None:
        self.name = name
        self._location = location
        self._connect = connect
        self.folder = StoredRun(location.resolve()) if isinstance(location, Path) else None
        self._lock = threading.RLock()
        self._curves_lock = threading.Lock()
        self._client: Client | None = None
        self._status = RunStatus("starting")
        self._due_s = 0.0
        self._stamp: tuple[float, ...] = ()  # the times of the files that `_status` was read from
        self._curves = Curves()
        self._scores = Curves(OUTLINE_TAGS)
        self._cursor = 0
        self._events = EventCurves()
        self._score_events = EventCurves(OUTLINE_TAGS)
        self._settings: CheckedSettings | None = None
        self._settings_modified_s: float | None = None

    def status(self, *, is_urgent: bool = False) -> RunStatus:
        """Return the run's status, which may be a moment old unless `is_urgent`."""
        with self._lock:
            if is_urgent or time.monotonic() >= self._due_s:
                self._status = self._read_status()
                delay_s = _RETRY_S if self._status.is_unreachable else _FRESH_S
                self._due_s = time.monotonic() + delay_s
            return self._status

    def full_status(self) -> RunStatus:
        """Like `status`, but slower: check the settings, and fill in figures from the curves."""
        status = self.status()
        if self.folder is None or status.state == "starting":
            return status
        if damage := self._read_settings().damage:
            status = status._replace(damage=(*status.damage, damage))
        if status.stats and status.state != "killed":
            return status
        try:
            scores = self.curves(only_scores=True)
        except CorralError as error:
            return status._replace(problem=status.problem or str(error))
        stats = stats_of_curves(self.folder, scores, self.settings())
        if stats is None:
            return status
        if status.stats:
            return status._replace(stats=bring_up_to_date(status.stats, stats))
        state = "stopped" if status.state == "unreadable" else status.state
        return status._replace(state=state, stats=stats, is_partial=True)

    def settings(self) -> RunSettings | None:
        """Return a folder's settings, if they can be read."""
        return self._read_settings().settings

    def resume_command(self) -> str:
        """Return the command that continues the run, if there is one."""
        settings = self.settings()
        return self.folder.resume_command(settings) if self.folder and settings else ""

    def client(self) -> Client:
        """Return the shared client of the live run, or raise `CorralError`."""
        with self._lock:
            if self._client is None:
                self._client = self.connect()
            return self._client

    def connect(self) -> Client:
        """Return a new client of the live run, or raise `CorralError`."""
        return self._connect(self._location)

    def whole_folder(self) -> StoredRun:
        """Return the folder as it is now, or raise `CorralError` unless all of it may be read."""
        if self.folder is None:
            raise CorralError("only a run's folder has its settings.")
        self.folder.check_links()
        return StoredRun(self.folder.path)

    def curves(self, *, only_scores: bool = False) -> Mapping[tuple[str, str], Curve]:
        """Return the curves by behaviour and tag, or raise `CorralError` if they are damaged."""
        if self.folder is None:
            return self._curves.by_key
        with self._curves_lock:
            curves = self._scores if only_scores else self._curves
            events = self._score_events if only_scores else self._events
            try:
                curves.read_new_rows(self.folder.curve_file())
            except NoCurvesError:  # A run of an earlier release has no record of its own.
                if not curves.by_key:
                    curves.add_summaries(StoredRun(self.folder.path).summaries())
                if not curves.by_key:
                    raise
            try:
                return join_curves(events.read(self.folder.event_files()), curves.by_key)
            except CorralError:
                if not curves.by_key:
                    raise
                return curves.by_key

    def forget_curves(self) -> None:
        """Free the curves' memory, if the curves can be read again from the run's folder."""
        if self.folder is not None:
            self._curves = Curves()
            self._events = EventCurves()

    def model(self, behavior: str, *, best: bool) -> tuple[str, bytes]:
        """Return a model's file name and content, or raise `CorralError` if there is none."""
        if self.status().is_live:
            if model := self._pull_model(behavior, best=best):
                return model
        elif self.folder:
            stored = StoredRun(self.folder.path)
            if content := stored.read_model(behavior, best=best):
                return stored.model_path(behavior, best=best).name, content
        kind = "best model" if best else "model"
        raise CorralError(f"{behavior} has no {kind} yet.")

    def stored_players(self) -> dict[int, bool]:
        """Map each player that has logs in the run's folder to whether it has crashed."""
        if self.folder is None:
            return {}
        logs = self.folder.logs
        names = (log.stem.split("-")[1] for log in logs.glob("Player-*.log"))
        numbers = sorted({int(name) for name in names if name.isdecimal()})
        return {number: crash_log(logs, number).path.exists() for number in numbers}

    def stored_log(self, player: int) -> str:
        assert self.folder is not None
        return read_player_logs(self.folder.logs, player)

    def _pull_model(self, behavior: str, *, best: bool) -> tuple[str, bytes] | None:
        suffix = "-best" if best else ""
        with tempfile.TemporaryDirectory(prefix="corral-") as scratch, self.connect() as client:
            paths = client.pull(scratch, best=best)
            by_stem = {path.stem.removesuffix(suffix): path for path in paths}
            # A file's stem differs from its behaviour's name if that name is not a safe file name.
            by_name = {behavior_name(stem): path for stem, path in by_stem.items()}
            path = by_stem.get(behavior) or by_name.get(behavior)
            return (path.name, path.read_bytes()) if path else None

    def _read_settings(self) -> CheckedSettings:
        """Return the settings or their damage, and parse them only when the file has changed."""
        if self.folder is None:
            return CheckedSettings()
        modified_s = self.folder.settings_time()
        if self._settings is None or self._settings_modified_s != modified_s:
            self._settings = self.folder.check_settings()
            self._settings_modified_s = modified_s
        return self._settings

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
            # A folder has the summaries in its files, so only an address asks for them.
            cursor = None if self.folder else self._cursor
            stats = self.client().stats(cursor)
        except CorralError as error:
            self._disconnect()
            problem = str(error)
            if isinstance(error, CallTimeoutError):
                problem = (
                    "The learner does not answer in time. It may be frozen, or its network down."
                )
            elif isinstance(error, NoAnswerError) and self.folder is None:
                problem = f"No run answers at {self._location}. The run may have ended."
            # A folder has a live address only while its learner is alive.
            state = "live, no contact" if self.folder else "disconnected"
            return RunStatus(state, self._status.stats, problem, self._status.is_partial)
        if self.folder is None:
            if self._cursor == 0:  # A resumed learner sends its whole history again.
                self._curves = Curves()
            self._curves.add_summaries(stats.history)
            self._cursor = stats.cursor
        return RunStatus(stats.state, stats)

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.close()
        self._client = None
        self._cursor = 0

    def _read_folder(self, folder: StoredRun) -> RunStatus:
        stamp = folder.status_times()
        if stamp and stamp == self._stamp:
            return self._status
        status = StoredRun(folder.path).status()  # A fresh reader sees new behaviours.
        self._stamp = stamp if status.stats else ()
        return status
