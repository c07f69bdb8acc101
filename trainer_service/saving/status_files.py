"""`result.json`, `stats.json`, and ML-Agents' `training_status.json` and `timers.json`."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainer_service import __version__
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import write_atomically
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.runs import mlagents
from trainer_service.runs.metadata import CheckpointMetadata, find_checkpoints, read_metadata
from trainer_service.runs.reading.recovery import stats_of_checkpoint
from trainer_service.runs.reading.status import read_seeds
from trainer_service.runs.run_folder import RunFolder

StopReason = Literal[
    "max_steps",
    "max_time",
    "plateau",
    "target_reward",
    "signal",
    "stop_request",
    "players_left",
    "scene_changed",
]
"""Why a run ended in good order."""

_PACKAGES = ("torch", "numpy", "onnx", "grpcio")
_FIGURES = ("step", "episodes", "mean_reward", "mean_group_reward", "elo", "reached_target")


class StatusSnapshot(NamedTuple):
    """What the status files are to say, copied for the storage thread."""

    stats: RunStats
    update_s: Mapping[str, float]  # each behaviour's time in updates
    diagnoses: Mapping[str, Mapping[str, Any]]  # fields of `BehaviorStats`, also of absent ones
    reason: StopReason | None  # None while the run goes on
    error: Exception | None
    absent: Sequence[str]  # the unfinished behaviours without which the run has ended
    builds: Mapping[str, str]  # the first worker that had each build, by its fingerprint


class StatusFiles:
    """Describes the run for people and their scripts. A resume needs none of these files."""

    def __init__(self, folder: RunFolder, seed: int, *, resume: bool) -> None:
        self._folder = folder
        self._seed = seed
        # A resume keeps the entries of the behaviours that do not appear this time.
        self._status = mlagents.read_status(folder.path) if resume else {}
        self._seeds = read_seeds(folder) if resume else []

    def write(self, snapshot: StatusSnapshot) -> None:
        behaviors = dict(self._stats_of_absent(snapshot)) | snapshot.stats.behaviors
        # Troubles name hosts, and these files may be published.
        stats = replace(snapshot.stats, behaviors=behaviors, troubles=[])
        has_trained = bool(snapshot.update_s)
        if has_trained and self._seeds[-1:] != [self._seed]:
            self._seeds.append(self._seed)
        self._update_training_status(stats)
        updates = {f"update.{name}": {"total": total} for name, total in snapshot.update_s.items()}
        timers = {"name": "root", "total": stats.elapsed_s, "children": updates}
        files = {
            self._folder.status: self._status,
            self._folder.logs / "timers.json": timers,
            self._folder.stats: asdict(stats),
            self._folder.result: self._result(stats, snapshot),
        }
        for path, content in files.items():
            write_atomically(path, json.dumps(content, indent=4).encode())

    def _update_training_status(self, stats: RunStats) -> None:
        for parameter, number in stats.lessons.items():
            self._status.setdefault(parameter, {})["lesson_num"] = number
        for name, behavior in stats.behaviors.items():
            section = self._status.setdefault(name, {})
            section.update(self._checkpoints(name))
            section["ledger"] = asdict(behavior.ledger)
            if behavior.elo is not None:
                section["elo"] = behavior.elo
        self._status.setdefault("metadata", {}).update(
            stats_format_version="0.3.0",
            corral_version=__version__,
            torch_version=version("torch"),
        )

    def _stats_of_absent(self, snapshot: StatusSnapshot) -> Iterator[tuple[str, BehaviorStats]]:
        """Yield the stats of the behaviours that have a checkpoint but have not appeared."""
        for name in self._folder.stems.keys() - snapshot.stats.behaviors.keys():
            with suppress(CorralError, OSError, IndexError):
                metadata = _cached_metadata(find_checkpoints(self._folder.behavior(name))[-1])
                diagnosis = snapshot.diagnoses.get(name, {})
                yield name, replace(stats_of_checkpoint(metadata), **diagnosis)

    def _result(self, stats: RunStats, snapshot: StatusSnapshot) -> dict[str, Any]:
        error = snapshot.error
        versions = {"python": platform.python_version(), "corral": __version__}
        versions |= {package: version(package) for package in _PACKAGES}
        return {
            "run_id": stats.run_id,
            "seed": self._seed,
            "seeds": self._seeds,
            "stopped_by": "error" if error else snapshot.reason,
            "error": str(error) if error else None,
            "elapsed_s": stats.elapsed_s,
            "behaviors": {
                name: self._behavior_result(name, behavior)
                for name, behavior in stats.behaviors.items()
            },
            "lessons": stats.lessons,
            "versions": versions,
            "absent": snapshot.absent,
            "builds": snapshot.builds,
        }

    def _behavior_result(self, name: str, behavior: BehaviorStats) -> dict[str, Any]:
        result = {key: getattr(behavior, key) for key in _FIGURES}
        result["score"] = asdict(behavior.score) if behavior.score else None
        result["best"] = self._best(name)
        result["findings"] = [asdict(finding) for finding in behavior.findings]
        return result

    def _best(self, behavior: str) -> dict[str, Any] | None:
        with suppress(CorralError, OSError):
            metadata = _cached_metadata(self._folder.best_checkpoint(behavior))
            if metadata.score is not None:
                figures = asdict(metadata.score)
                return {"step": metadata.step, "score": figures.pop("mean"), **figures}
        return None

    def _checkpoints(self, behavior: str) -> dict[str, Any]:
        entries = []
        folder = self._folder.behavior(behavior)
        # If ML-Agents resumes this run, it deletes the listed files as it rotates its checkpoints.
        is_shared = (folder / mlagents.CHECKPOINT).exists()
        for path in find_checkpoints(folder):
            try:
                metadata = _cached_metadata(path)
            except (CorralError, OSError):
                continue  # The file is damaged, or the user has just deleted it.
            entries.append(
                {
                    "steps": metadata.step,
                    "file_path": str(path.with_suffix(".onnx")),
                    "reward": metadata.mean_reward,
                    "creation_time": metadata.created,
                    "auxillary_file_paths": [] if is_shared else [str(path)],  # ML-Agents' spelling
                }
            )
        if not entries:
            return {}
        final = entries[-1] | {"file_path": str(self._folder.model(behavior))}
        return {"checkpoints": entries, "final_checkpoint": final}


def _cached_metadata(checkpoint: Path) -> CheckpointMetadata:
    """Read each header once, since every save of every behaviour lists all checkpoints again."""
    status = checkpoint.stat()
    return _read_once(checkpoint, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=2048)
def _read_once(checkpoint: Path, _version: tuple[int, ...]) -> CheckpointMetadata:
    return read_metadata(checkpoint)
