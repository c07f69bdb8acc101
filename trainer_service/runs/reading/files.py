"""Listing a stored run's models, curves and results. The folder may have come from anyone."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from trainer_service.core.errors import CorralError
from trainer_service.runs import file_names, mlagents
from trainer_service.runs.file_names import EVENTS, NEWER, behavior_name, current_model
from trainer_service.runs.run_folder import RunFolder

_OWN_EVENTS = re.compile(rf"{re.escape(EVENTS)}\d+\.\d{{6}}\.")  # ML-Agents' have whole seconds.


def check_inside(folder: RunFolder, path: Path) -> Path:
    """Return the path, or raise `CorralError` if it is a link that leads out of the folder."""
    if not Path(os.path.realpath(path)).is_relative_to(folder.path):
        raise CorralError(f"{path.name} is a link that leads out of the run's folder.")
    return path


def find_models(run: Path, stems: Mapping[str, str], *, best: bool) -> dict[str, Path]:
    """Find each behaviour's last or best model, even in a folder that has only models."""
    names = {stem: name for name, stem in stems.items()}
    models = {}
    for path in sorted(run.glob("*.onnx")):
        # A behaviour's own name may end in "-best".
        is_best = path.stem.endswith("-best") and path.stem not in names
        if is_best == best and path.is_file() and not path.stem.endswith(NEWER):
            stem = path.stem.removesuffix("-best") if best else path.stem
            models[names.get(stem, behavior_name(stem))] = current_model(path)
    return models


def find_curve_file(folder: RunFolder) -> Path:
    return check_inside(folder, folder.curves if folder.curves.exists() else folder.stats_csv)


def find_event_files(run: Path, folder: RunFolder) -> dict[str, list[Path]]:
    has_curve_file = find_curve_file(folder).exists()
    if has_curve_file and not mlagents.find_checkpoints(run):
        return {}
    files: dict[str, list[Path]] = {}
    for path in sorted(run.glob(f"*/{EVENTS}*")):
        if has_curve_file and _OWN_EVENTS.match(path.name):
            continue
        if check_inside(folder, path).is_file():
            files.setdefault(behavior_name(path.parent.name), []).append(path)
    return files


def find_result_files(folder: RunFolder) -> dict[PurePosixPath, Path]:
    files = {}
    for file in sorted(file_names.written_by_trainer(file_names.list_files(folder.path))):
        path = folder.path / file
        is_link = path.resolve() != path
        if not (is_link or file.stem.endswith(NEWER)):
            files[file] = current_model(path)
    # The user may have edited stats.csv, so its content is taken from the run's own record.
    if record := files.pop(PurePosixPath(file_names.CURVES), None):
        files[PurePosixPath(folder.stats_csv.name)] = record
    return files
