"""A results folder that ML-Agents wrote."""

import logging
import re
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import move

log = logging.getLogger(__name__)

CHECKPOINT = "checkpoint.pt"
BACKUP = "mlagents-backup-"


def find_checkpoints(run: Path) -> list[Path]:
    """List each behaviour's newest ML-Agents checkpoint in a run's folder."""
    return sorted(run.glob(f"*/{CHECKPOINT}"))


def fingerprint(behavior: Path) -> str:
    """Identify the weights of the checkpoint in a behaviour's folder. Empty if there is none."""
    return _fingerprint(behavior / CHECKPOINT)


def newest_step(behavior: Path) -> int:
    """Return the step that ML-Agents reached in a behaviour's folder, or 0 if it cannot resume."""
    newest = _numbered_copy(behavior)
    return _step(newest) if newest else 0


def read_status(run: Path) -> dict[str, dict[str, Any]]:
    """Read the sections of `training_status.json`, or none if it is missing or damaged."""
    with suppress(OSError, ValueError):  # A run that was killed has no status file.
        content = (run / "run_logs/training_status.json").read_bytes()
        return TypeAdapter(dict[str, dict[str, Any]]).validate_json(content)
    return {}


def read_lessons(run: Path) -> dict[str, int]:
    """Read each parameter's lesson number from the status file of either trainer."""
    numbers = {name: section.get("lesson_num") for name, section in read_status(run).items()}
    return {name: n for name, n in numbers.items() if isinstance(n, int) and n >= 0}


def read_results(run: Path) -> dict[str, tuple[int, float | None]]:
    """Read each behaviour's last step and mean reward from the status file."""
    results = {}
    for name, section in read_status(run).items():
        with suppress(LookupError, TypeError, ValueError):
            final = section["final_checkpoint"]
            reward = None if final["reward"] is None else float(final["reward"])
            results[name] = int(final["steps"]), reward
    return results


def read_rating(checkpoint: Path) -> float | None:
    """Return the Elo rating of a checkpoint's behaviour, if it had one."""
    rating = read_status(checkpoint.parents[1]).get(checkpoint.parent.name, {}).get("elo")
    return rating if isinstance(rating, float) and abs(rating) < 1e30 else None


def back_up(run: Path) -> None:
    """Copy what a resume could overwrite, unless that was done since ML-Agents last trained.

    ML-Agents' `.pt` files, older models and TensorBoard events are never touched.
    """
    checkpoints = find_checkpoints(run)
    if not checkpoints:
        return
    newest = [_numbered_copy(each.parent) or each for each in checkpoints]
    backup = run / f"{BACKUP}{max(map(_step, newest))}"
    if backup.exists():
        return
    files = [
        run / "configuration.yaml",
        *run.glob("*.onnx"),
        *(each.with_suffix(".onnx") for each in newest),
        *run.glob("run_logs/*.json"),
        *run.glob("run_logs/*.log"),
    ]
    unfinished = backup.with_name(f".{backup.name}")
    try:
        unfinished.mkdir(exist_ok=True)
        for file in filter(Path.is_file, files):
            copy = unfinished / file.relative_to(run)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy2(file, copy)
        move(unfinished, backup)
    except OSError as error:
        raise CorralError(f"Cannot back up the ML-Agents run in {run}: {error}.") from None
    log.info("What this run will overwrite of ML-Agents' is kept in %s.", backup)


def _numbered_copy(behavior: Path) -> Path | None:
    """Find the file, named by its step, that ML-Agents saved together with `checkpoint.pt`.

    Its step need not be the highest, since ML-Agents' `--force` leaves the earlier run's files.
    """
    wanted = fingerprint(behavior)
    if not wanted:
        return None
    numbered = sorted(behavior.glob("*-*.pt"), key=_step, reverse=True)
    return next((path for path in numbered if _fingerprint(path) == wanted), None)


def _fingerprint(checkpoint: Path) -> str:
    """A `.pt` file is a zip archive that holds its own name, so only its tensors are compared."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            sums = sorted(each.CRC for each in archive.infolist() if "/data/" in each.filename)
    except OSError:
        return ""
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        sums = [checkpoint.stat().st_size]
    return f"{zlib.crc32(repr(sums).encode()):08x}"


def _step(checkpoint: Path) -> int:
    match = re.search(r"-(\d+)$", checkpoint.stem)
    return int(match[1]) if match else 0
