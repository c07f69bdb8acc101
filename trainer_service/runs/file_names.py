"""Which files in a run's folder belong to which behaviour, and which a trainer wrote at all.

A behaviour has a folder and two models, all named after its *stem*. The stem is the behaviour's
name, with `%XX` for what Windows forbids in a file's name, and with `~2` or a higher number added
if it would otherwise share a file with another behaviour.
"""

import os
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from trainer_service.core.errors import CorralError
from trainer_service.runs.metadata import find_checkpoints, read_metadata
from trainer_service.runs.mlagents import BACKUP, CHECKPOINT

RUN_FILES = ("configuration.yaml", "result.json", "stats.csv")
LOGS = "run_logs"
STATUS_FILES = tuple(f"{LOGS}/{name}.json" for name in ("training_status", "timers", "stats"))
CURVES = f"{LOGS}/curves.log"
REPLAY_BUFFER = "replay.npz"
EVENTS = "events.out.tfevents."

NEWER = "~new"
"""Ends the stem of a model that is written beside the old model, which another program has open."""

_FORBIDDEN_ON_WINDOWS = re.compile(
    r'[<>:"|?*]|[. ]$|^(?=(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)).', re.I
)
_NUMBERED = re.compile(r"(.+)~\d+")
_STEP_OR_BEST = (
    r"-(\d+|best|\d+-best|\d+-skill|skill\d+|stat-[\w.+]+)(~new)?\.(safetensors|damaged|onnx|pt|nn)"
)
_MODEL_SUFFIX = re.compile(rf"(-best|-\d+)?({NEWER})?$")
_FIXED_NAMES = (CHECKPOINT, REPLAY_BUFFER, "last_replay_buffer.hdf5")


def escape(name: str) -> str:
    """Make a name fit for a file on any system, so that results can move between systems."""
    return _FORBIDDEN_ON_WINDOWS.sub(lambda match: f"%{ord(match[0]):02X}", name)


def behavior_name(stem: str) -> str:
    """Return the name that a stem was most likely made from."""
    escaped = _without_number(stem)
    name = unquote(escaped)
    return name if escape(name) == escaped else escaped


def behavior_of_file(model: Path) -> str:
    """Guess a behaviour from a file name such as `Ball-best.onnx` or `Ball-5000.onnx`."""
    return behavior_name(_MODEL_SUFFIX.sub("", model.stem))


def opponent_key(behavior: str, path: Path) -> int:
    """Number a behaviour's outside model by its path, in the same way in every run."""
    return zlib.crc32(f"{behavior}/{path.as_posix()}".encode(errors="replace"))


def choose_stem(name: str, taken: Iterable[str]) -> str:
    """Find a stem whose files no file system would confuse with the files of the taken stems."""
    used = {_fold(file) for file in (*RUN_FILES, LOGS)}
    used |= {_fold(file) for stem in taken for file in files_of(stem)}
    numbered = (f"{escape(name)}~{number}" for number in count(2))
    stems = chain([escape(name)], numbered)
    return next(stem for stem in stems if used.isdisjoint(map(_fold, files_of(stem))))


def files_of(stem: str) -> tuple[str, ...]:
    """Name a behaviour's folder, its model, its best model, and each model's `newer_model`."""
    return stem, *(f"{stem}{kind}.onnx" for kind in ("", "-best", NEWER, f"-best{NEWER}"))


def newer_model(model: Path) -> Path:
    """Return where a model is written while another program has the old one open."""
    return model.with_stem(model.stem + NEWER)


def current_model(model: Path) -> Path:
    """Return the model's `newer_model` if that file exists and is no older, or else the model."""
    newer = newer_model(model)
    is_usable = newer.exists() and not newer.is_symlink()  # A link could lead anywhere.
    return newer if is_usable and newer.stat().st_mtime >= model.stat().st_mtime else model


def read_stems(run: Path) -> dict[str, str]:
    """Map each behaviour that has files in a run's folder to its stem.

    The folder's name counts, not the checkpoint's, so that users can rename a behaviour.
    """
    stems = {}
    renamed = {
        folder.name
        for folder in run.glob("*/")
        if find_checkpoints(folder) or os.path.lexists(folder / CHECKPOINT)
    }
    for stem in sorted(behavior_folders(list_files(run)) | renamed):
        name = behavior_name(stem)
        with suppress(CorralError, IndexError):
            if name != stem and read_metadata(find_checkpoints(run / stem)[-1]).spec.name == stem:
                name = stem
        stems[name] = stem
    return stems


def list_files(run: Path) -> list[PurePosixPath]:
    """List a folder's entries two levels deep, which is as deep as a trainer writes."""
    return [PurePosixPath(*p.relative_to(run).parts) for p in (*run.glob("*"), *run.glob("*/*"))]


def behavior_folders(files: Collection[PurePosixPath]) -> set[str]:
    """Tell the behaviours' folders from the user's own, which may include copies of them."""
    inner = [
        file for file in files if len(file.parts) == 2 and not str(file).startswith((BACKUP, "."))
    ]
    with_own_saves = {file.parts[0] for file in inner if _is_named_after_folder(file)}
    with_events = {file.parts[0] for file in inner if file.name.startswith(EVENTS)}
    with_saves = {file.parts[0] for file in inner if re.search(f"{_STEP_OR_BEST}$", file.name)}
    return with_own_saves | (with_events - with_saves)


def written_by_trainer(
    files: Collection[PurePosixPath], known: Collection[str] = ()
) -> list[PurePosixPath]:
    """Pick, by name, the results that corral or ML-Agents wrote. Logs are not results.

    Args:
        files: Relative to a run's folder.
        known: Behaviours whose folders count whatever they hold.
    """
    stems = behavior_folders(files) | set(known)
    models = (model for stem in stems for model in files_of(stem)[1:])
    named = {*RUN_FILES, *STATUS_FILES, CURVES, *models}

    def is_result(file: PurePosixPath) -> bool:
        if str(file) in named:
            return True
        if len(file.parts) != 2 or file.parts[0] not in stems:
            return False
        has_known_name = file.name.startswith(EVENTS) or file.name in _FIXED_NAMES
        return has_known_name or _is_named_after_folder(file)

    return list(filter(is_result, files))


def _without_number(stem: str) -> str:
    match = _NUMBERED.fullmatch(stem)
    return match[1] if match else stem


def _is_named_after_folder(file: PurePosixPath) -> bool:
    names = "|".join(map(re.escape, (file.parts[0], _without_number(file.parts[0]))))
    return bool(re.fullmatch(f"({names}){_STEP_OR_BEST}", file.name))


def _fold(name: str) -> str:
    """Windows and macOS ignore letter case, macOS the form of an accent, Windows a final dot."""
    return unicodedata.normalize("NFD", name).casefold().rstrip(". ")
