"""A run's results on disk, in ML-Agents' layout."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path, PurePath
from typing import Self

from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import PARTIAL_NAME, move, write_atomically
from trainer_service.runs import file_names, mlagents, replacement
from trainer_service.runs.lease import Lease, LeaseHeldError

log = logging.getLogger(__name__)

_CHECKPOINTS = "*/*-[0-9]*.safetensors"
_MAX_NAME_BYTES = 200  # File systems allow 255, and a checkpoint's name adds a step and a suffix.


class RunFolder:
    """The paths within a run's folder, and the rules for claiming it."""

    def __init__(self, results_dir: Path, run_id: str) -> None:
        """Name the folder without touching the disk. A run id may have slashes, to group runs.

        Raises:
            CorralError: The run id would lead out of `results_dir`.
        """
        relative = PurePath(run_id)
        if not relative.parts or relative.anchor or ".." in relative.parts:
            raise CorralError(
                f"The run id {run_id!r} must name a folder inside the results folder. "
                "Use --results-dir to put results elsewhere."
            )
        self.run_id = run_id
        self.path = results_dir / relative
        self.configuration = self.path / "configuration.yaml"
        self.stats_csv = self.path / "stats.csv"
        self.curves = self.path / file_names.CURVES
        self.result = self.path / "result.json"
        self.logs = self.path / file_names.LOGS
        self.status = self.logs / "training_status.json"
        self.stats = self.logs / "stats.json"
        self.address = self.logs / "address"
        self.learner_log = self.logs / "learner.log"
        self.command = self.logs / "command.json"
        self.port = self.logs / "port"
        self.authority = self.logs / "ca.pem"
        self.lease = Lease(self.logs)
        self._published: dict[Path, bytes] = {}  # the files that say where the learner listens

    @classmethod
    def at(cls, path: Path) -> Self:
        path = path.resolve()
        return cls(path.parent, path.name)

    @property
    def has_trained(self) -> bool:
        """Whether the folder holds a run to resume."""
        return bool(self.stored_configuration or mlagents.find_checkpoints(self.path))

    @property
    def stored_configuration(self) -> Path | None:
        """The file with the settings of the run to resume, even after an interrupted `--force`."""
        set_aside = self.path / replacement.PENDING / self.configuration.name
        return next((path for path in (set_aside, self.configuration) if path.exists()), None)

    def stored_initialize_from(self, default: str | None = None) -> str | None:
        """Return the `initialize_from` that the run began with, or `default` if it is unknown."""
        with suppress(CorralError, LookupError, TypeError):
            if stored := self.stored_configuration:
                source = read_document(stored)["checkpoint_settings"]["initialize_from"]
                return None if source is None else str(source)
        return default

    @cached_property
    def stems(self) -> dict[str, str]:
        """The stem of each behaviour's files, by behaviour name. See `file_names`."""
        return file_names.read_stems(self.path)

    def opponent_copy(self, behavior: str, path: Path) -> Path:
        """Return where the run keeps its copy of a behaviour's outside model."""
        return self.logs / f"opponent-{file_names.opponent_key(behavior, path):08x}.onnx"

    def live_address(self) -> str | None:
        """Return where the run's learner listens, or None if it has ended or died."""
        try:
            address = self.address.read_text()
        except (OSError, ValueError):
            return None
        # A killed run leaves its address behind, and another run may have that port by now.
        return address.strip() if self.lease.is_taken() else None

    def publish_address(self, address: str, port: int, authority: str | None) -> None:
        """Record where the learner listens, for the commands that are given the run's folder.

        Args:
            authority: Under TLS, the certificate that clients are to trust.
        """
        files = {self.port: f"{port}\n".encode(), self.address: f"{address}\n".encode()}
        if authority is None:
            self.authority.unlink(missing_ok=True)
        else:
            files = {self.authority: authority.encode(), **files}  # The address must come last.
        try:
            for path, content in files.items():
                write_atomically(path, content)
        finally:
            self._published = files  # Only now, since another thread calls `restore_address`.

    def restore_address(self) -> None:
        """Write the published address again, if it is missing."""
        if not os.path.lexists(self.address):
            for path, content in self._published.items():
                write_atomically(path, content)

    def last_port(self) -> int | None:
        """Return the port on which the run's learner last listened, if it is known."""
        with suppress(OSError, ValueError):
            port = int(self.port.read_text())
            if 0 < port < 1 << 16:
                return port
        return None

    def behavior(self, name: str) -> Path:
        """Return the folder of a behaviour's checkpoints and TensorBoard events.

        Raises:
            CorralError: The name cannot be a folder's.
        """
        reserved = ("", ".", "..", file_names.LOGS, *file_names.RUN_FILES, replacement.EARLIER)
        is_unusable = name in reserved or "/" in name or "\\" in name or not name.isprintable()
        if is_unusable or len(file_names.escape(name).encode()) > _MAX_NAME_BYTES:
            raise CorralError(
                f"The Behavior Name {name!r} cannot name a results folder. Rename it in Unity."
            )
        if name not in self.stems:
            self.stems[name] = file_names.choose_stem(name, self.stems.values())
        return self.path / self.stems[name]

    def model(self, behavior: str, *, best: bool = False) -> Path:
        """Return the ONNX file for Unity: of the last policy, or of the best."""
        _, last, best_model, *_ = file_names.files_of(self.behavior(behavior).name)
        return self.path / (best_model if best else last)

    def checkpoint_prefix(self, behavior: str) -> str:
        """Return the name, escaped unless the run was stored with the plain name."""
        is_plain = self.behavior(behavior).name.startswith(behavior)
        return behavior if is_plain else file_names.escape(behavior)

    def best_checkpoint(self, behavior: str) -> Path:
        return self.behavior(behavior) / f"{self.checkpoint_prefix(behavior)}-best.safetensors"

    @contextmanager
    def claim(self, options: CheckpointSettings) -> Iterator[None]:
        """Keep other runs out of the folder. An earlier run's results stay as they are.

        Raises:
            CorralError: The folder does not suit `--resume` or `--force`, or a live run has it.
        """
        lease = Lease(self.logs)
        self.lease = lease
        try:
            self.check_options(options)
            self.logs.mkdir(parents=True, exist_ok=True)
            lease.acquire()
        except LeaseHeldError as host:
            raise CorralError(
                f"The run {self.run_id!r} is still running, on {host}. Stop it, or choose another "
                "--run-id."
            ) from None
        except OSError as error:
            raise CorralError(f"Cannot write to {self.logs}: {error.strerror}.") from None
        try:
            self._clean_up(resume=options.resume)
            yield
        finally:
            self._published = {}
            if lease.is_ours():
                with suppress(OSError):
                    self.address.unlink()
            lease.release()

    def begin(self, settings: RunSettings) -> None:
        """Replace an earlier run under `--force`, and record the settings.

        This is called only once a behaviour is ready to train, so a failed start loses nothing.

        Raises:
            CorralError: The folder cannot be written. An earlier run is intact.
        """
        options = settings.checkpoint_settings
        try:
            if options.resume:
                self.write_configuration(settings)
            elif self._holds_training():  # The claim has made sure of --force.
                log.info("Replacing the earlier run in %s.", self.path)
                with replacement.replacing_results(self.path, settings.behaviors):
                    self.write_configuration(settings)
            else:
                if statistics := self._statistics():
                    folder = replacement.set_aside(statistics, self.path)
                    log.info("The statistics of an earlier --inference run are kept in %s.", folder)
                if not options.inference:
                    self.write_configuration(settings)
        except OSError as error:
            if not options.resume:
                raise CorralError(f"Cannot start a run in {self.path}: {error}.") from None
            log.warning("Cannot bring %s up to date: %s.", self.configuration, error.strerror)

    def write_configuration(self, settings: RunSettings) -> None:
        write_atomically(self.configuration, settings.to_yaml().encode())

    @cached_property
    def rescue_folder(self) -> "RunFolder":
        """A new folder for results that cannot be saved in this one, beside it if possible."""
        with suppress(OSError):
            names = (f"{self.path.name}-rescued-{number}" for number in count(1))
            path = next(path for path in map(self.path.with_name, names) if not path.exists())
            path.mkdir(parents=True)
            return RunFolder.at(path)
        return RunFolder.at(Path(tempfile.mkdtemp(prefix="corral-rescued-")))

    def _clean_up(self, *, resume: bool) -> None:
        try:
            self.address.unlink(missing_ok=True)
            replacement.recover(self.path)
            for pattern in (PARTIAL_NAME.format("*"), f"*/{PARTIAL_NAME.format('*')}"):
                for unfinished in self.path.glob(pattern):
                    with suppress(PermissionError):  # The file is open, and does no harm.
                        unfinished.unlink()
            self.stems = file_names.read_stems(self.path) if resume else {}
            if resume:
                mlagents.back_up(self.path)
                self._separate_behaviors()
        except OSError as error:
            raise CorralError(f"Cannot write to {self.path}: {error}.") from None

    def _separate_behaviors(self) -> None:
        """In a stored run, `Ball` and `Ball-best` may share a model. The second gets a new stem."""
        for name, stem in self.stems.items():
            if stem.endswith("-best") and stem.removesuffix("-best") in self.stems.values():
                self.stems[name] = file_names.choose_stem(name, self.stems.values())
                move(self.path / stem, self.path / self.stems[name])

    def check_options(self, options: CheckpointSettings) -> None:
        """Raise `CorralError` if the folder does not suit `--resume`, `--force` or their lack."""
        if options.resume:
            if not (self.logs.is_dir() or self.has_trained or any(self.path.glob(_CHECKPOINTS))):
                raise CorralError(f"There is no run to resume in {self.path}.")
        elif self.path.exists() and self._holds_training():
            if options.inference:
                raise CorralError(
                    f"The run {self.run_id!r} already exists. To watch it play, add --resume."
                )
            if not options.force:
                raise CorralError(
                    f"The run {self.run_id!r} already exists in {self.path}. Use --resume to "
                    "continue it, --force to replace it, or another --run-id."
                )
            if not self.logs.is_dir() and any(self.path.iterdir()):
                raise CorralError(f"{self.path} is not a run, so --force will not replace it.")
            for inner in self.path.glob(f"*/**/{self.logs.name}"):
                top = inner.relative_to(self.path).parts[0]
                if not top.startswith((mlagents.BACKUP, ".", replacement.EARLIER)):
                    raise CorralError(
                        f"{self.path} holds another run, {inner.parent}, so --force will not "
                        "replace it."
                    )

    def _statistics(self) -> list[Path]:
        patterns = self.stats_csv.name, file_names.CURVES, f"*/{file_names.EVENTS}*"
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _holds_training(self) -> bool:
        """Whether the folder has more than logs and the statistics of an `--inference` run."""
        if not self.logs.is_dir():
            return True
        harmless = {self.logs, self.path / replacement.EARLIER, *self._statistics()}
        return any(
            entry not in harmless and not (entry.is_dir() and harmless.issuperset(entry.iterdir()))
            for entry in self.path.iterdir()
        )
