"""How a run that is not live stands, by its status files and its log."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter

from trainer_service.core.errors import CorralError
from trainer_service.core.stats.run_stats import RunStats, final_stats
from trainer_service.runs import file_names, mlagents, older_formats
from trainer_service.runs.metadata import CheckpointMetadata
from trainer_service.runs.reading.recovery import stats_of_checkpoints
from trainer_service.runs.run_folder import RunFolder

LIVE_STATES = ("training", "paused", "waiting", "inference", "stopping")
STATS_DAMAGE = (
    "run_logs/stats.json is damaged. The figures are from the checkpoints and curves instead.\n"
    "It holds nothing that training or the models need. Delete it, or let a resume write it again."
)
_LOG_RECORD = re.compile(r"^[-\d]+ [:,\d]+ \[(\w+)\] ", re.MULTILINE)
_LOG_TAIL_BYTES = 1 << 16


class RunStatus(NamedTuple):
    """How a run stands.

    Attributes:
        state: A state of `RunStats`, or `starting`, `ML-Agents` or `unreadable`. A learner that
            cannot be asked is `live, no contact` if it holds its folder, and else `disconnected`.
        stats: The last statistics that are known.
        problem: Why the run has failed, or cannot be reached or read.
        is_partial: Whether `stats` was put together from checkpoints or curves, and so lacks the
            figures of the scene.
        damage: For each damaged file, what is wrong and what to do.
    """

    state: str
    stats: RunStats | None = None
    problem: str = ""
    is_partial: bool = False
    damage: tuple[str, ...] = ()

    @property
    def is_live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def is_unreachable(self) -> bool:
        return self.state in ("disconnected", "live, no contact")


class _Result(BaseModel):
    stopped_by: str | None
    error: str | None = None
    seed: int | None = None
    seeds: list[int] | None = None


def read_saved_status(folder: RunFolder) -> RunStatus:
    """Read the status of the last save, or raise `CorralError` if it is missing or damaged."""
    stats = read_last_stats(folder)
    return RunStatus(stats.state, stats, _error_of(_read_result(folder)))


def recover_status(folder: RunFolder, newest: Mapping[str, CheckpointMetadata]) -> RunStatus:
    """Work the status out without `stats.json`.

    Args:
        newest: The last checkpoint of each behaviour that corral has trained last.
    """
    result = _read_result(folder)
    if newest:
        if result is not None:
            stopped_by = result.stopped_by
        else:  # Only a killed run leaves its address behind.
            stopped_by = None if folder.address.exists() else "signal"
        stats = final_stats(stats_of_checkpoints(folder.run_id, newest), stopped_by)
        return RunStatus(stats.state, stats, _error_of(result), is_partial=True)
    if _is_of_mlagents(folder):
        return RunStatus("ML-Agents")
    if not (folder.logs.is_dir() or folder.configuration.exists()):
        problem = "is not a run" if folder.path.exists() else "has been moved or deleted"
        return RunStatus("unreadable", problem=f"This folder {problem}.")
    if (folder.logs / "owner").exists() and folder.lease.is_taken():
        return RunStatus("starting")
    if error := _read_final_error(folder.learner_log):
        return RunStatus("failed", problem=error)
    if folder.address.exists():
        return RunStatus("killed")
    problem = "The run has saved no statistics. See its run_logs/learner.log."
    return RunStatus("unreadable", problem=problem)


def read_seeds(folder: RunFolder) -> list[int]:
    """List the seeds with which a run has trained, in order, as far as they are known."""
    result = _read_result(folder)
    if result is None:
        return []
    if result.seeds is not None:
        return result.seeds
    return [] if result.seed is None else [result.seed]


def read_last_stats(folder: RunFolder) -> RunStats:
    """Read the stats of an ended run's last save, or raise `CorralError` if there are none."""
    try:
        fields = older_formats.upgrade_stats(json.loads(folder.stats.read_bytes()))
        stats = _stats_reader().validate_python(fields)
    except OSError as error:
        raise CorralError(
            f"{folder.path} is not a run that has saved: {folder.stats}: {error.strerror}."
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CorralError(f"{folder.stats} is damaged.") from None
    result = _read_result(folder)
    # Without result.json, only the figures can tell a finished run from a stopped one.
    return final_stats(stats, result.stopped_by if result else "signal")


@cache
def _stats_reader() -> TypeAdapter[RunStats]:
    return TypeAdapter(RunStats)  # Making an adapter takes far longer than reading a file.


def _is_of_mlagents(folder: RunFolder) -> bool:
    metadata = mlagents.read_status(folder.path).get("metadata", {})
    if mlagents.find_checkpoints(folder.path) or "mlagents_version" in metadata:
        return True
    # Until its first checkpoint, ML-Agents has written nothing but events.
    is_corrals = folder.learner_log.exists() or folder.address.exists() or folder.stats.exists()
    return not is_corrals and any(folder.path.glob(f"*/{file_names.EVENTS}*"))


def _read_result(folder: RunFolder) -> _Result | None:
    with suppress(OSError, ValueError):
        return _Result.model_validate_json(folder.result.read_bytes())
    return None


def _error_of(result: _Result | None) -> str:
    if result is None or result.error is None:
        return ""
    return result.error


def _read_final_error(log: Path) -> str:
    """Return the error with which a learner's log ends, if it does."""
    with suppress(OSError, ValueError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        *_, level, message = _LOG_RECORD.split(file.read().decode(errors="replace"))
        return message.strip() if level == "ERROR" else ""
    return ""
