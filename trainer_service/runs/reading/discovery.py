"""Finding the runs in a results folder."""

import os
from contextlib import suppress
from pathlib import Path

from trainer_service.runs.file_names import LOGS
from trainer_service.runs.mlagents import BACKUP

_MAX_DEPTH = 4  # A run id may have slashes.


def find_runs(folder: Path, depth: int = 0) -> list[Path]:
    """List the runs in a results folder, and also each of its direct subfolders that holds none."""
    if os.path.lexists(folder / LOGS):  # A run may hold further runs, as with the id base/seed2.
        inner = sorted(logs.parent for logs in folder.glob(f"*/{LOGS}"))
        return [folder, *(run for run in inner if not run.name.startswith((".", BACKUP)))]
    runs = []
    if depth < _MAX_DEPTH:
        with suppress(OSError):
            for entry in sorted(folder.iterdir()):
                if entry.is_dir() and not entry.name.startswith("."):
                    runs += find_runs(entry, depth + 1)
    has_files = any(os.path.lexists(folder / name) for name in ("configuration.yaml", "stats.csv"))
    if not runs and (depth == 1 or has_files):
        return [folder]
    return runs
