"""Adding the user's files to a job's package, and rewriting their paths in the settings."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from corral.cluster.package import Package, is_cache_or_hidden, walk_files
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.demos.loading import read_recordings
from trainer_service.runs.stored_run import StoredRun
from trainer_service.transport.tokens import public_token_name
from workers.envs.registry import is_build
from workers.envs.unity.executable import NoBuildError, find_executable

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
# Unity's folders that a build does not need, then files that must not leave this machine.
_EXCLUDED = ("*_DoNotShip", "*_BackUpThisFolder_*", "results", ".*", "token", "*.pem", "*.key")
_MAX_TOKEN_FILE_BYTES = 128


def find_local_build(env_path: str) -> Path | None:
    """Return the Linux build that `--env` names, or None if it is not on this machine.

    Raises:
        CorralError: The build is for another system, or is missing and has a relative path, which
            cannot refer to a build on the nodes.
    """
    if not is_build(env_path):
        return None
    try:
        return find_executable(env_path, Path.cwd(), "linux")
    except NoBuildError:
        if not env_path.startswith(("/", "~")):
            raise
    return None


def ship_build(package: Package, executable: Path, secrets: Collection[Path]) -> str:
    """Add a build's folder to the package, except `secrets`, and return the job's `--env`.

    Raises:
        PackageTooLargeError: The build does not fit.
        CorralError: The build's folder is, or contains, the home folder.
    """
    folder = executable.parent
    if Path.home().resolve().is_relative_to(folder.resolve()):
        raise CorralError(f"A build is shipped with its folder, so move it out of {folder}.")
    private = {path.resolve() for path in secrets}

    def is_excluded(path: Path) -> bool:
        if _is_unwanted(path, folder) or path.resolve() in private:
            log.info("Leaving out %s.", path)
            return True
        return False

    try:
        files = list(walk_files(folder, is_excluded))
    except OSError as error:
        raise CorralError(f"Cannot ship {error.filename}: {error.strerror}.") from None
    log.info("Packing %s, with %d file(s).", folder, len(files))
    package.add_files(folder, files, under="build")
    return f"build/{executable.name}"


def ship_modules(package: Package, settings: RunSettings) -> None:
    """Add the modules of `module:Class` plugins and of `gym:MODULE:ID` from the working folder."""
    names = list(find_local_plugins(settings.model_dump()))
    match str(settings.env_settings.env_path).split(":"):
        case ["gym", module, _]:
            names.append(module)
    cwd = Path.cwd()
    top_level_names = {re.split("[.:]", name)[0] for name in names}
    for top in sorted(top_level_names):
        if (cwd / f"{top}.py").is_file():
            package.add_files(cwd, [cwd / f"{top}.py"], under=".")
        elif top.isidentifier() and (cwd / top).is_dir():
            package.add_files(cwd, walk_files(cwd / top, is_cache_or_hidden), under=".")


def ship_settings(package: Package, settings: RunSettings, env_path: str) -> None:
    """Add the settings as one YAML file, with the demonstrations and checkpoints that they name.

    Args:
        env_path: The value of `--env` on the nodes.
    """
    data = yaml.safe_load(settings.to_yaml())
    data["env_settings"]["env_path"] = env_path
    sections = [(data["behaviors"][name], each) for name, each in settings.behaviors.items()]
    if settings.default_settings is not None:
        sections.append((data["default_settings"], settings.default_settings))

    initial = settings.checkpoint_settings.initial_run
    if initial and initial.is_file():
        # The folder keeps its name, since that names the behaviour of an ML-Agents checkpoint.
        under = f"inputs/initial/{initial.absolute().parent.name}"
        data["checkpoint_settings"]["initialize_from"] = _ship_input(package, initial, under)

    shipped: dict[Path, str] = {}
    for section, behavior in sections:
        for keys, path in _inputs_of(behavior).items():
            if path.exists():  # `check_preflight` has warned of a missing demonstration.
                if path not in shipped:
                    shipped[path] = _ship_input(package, path, f"inputs/{len(shipped)}")
                _set_nested(section, keys, shipped[path])
        for keys, paths in behavior.opponent_paths.items():
            for path in paths:
                if path not in shipped:
                    shipped[path] = _ship_opponent(package, path, f"inputs/{len(shipped)}")
            listed = [shipped[path] for path in paths]
            _set_nested(section, keys, listed[0] if behavior.frozen_model else listed)
    package.add_text(CONFIG, yaml.safe_dump(data, sort_keys=False))


def _inputs_of(behavior: BehaviorSettings) -> dict[tuple[str, ...], Path]:
    """List the files that a behaviour's settings name, by the keys that lead to each."""
    inputs = dict(behavior.demo_paths)
    if behavior.init_path and behavior.init_path.is_file():  # Otherwise it is on the cluster.
        inputs[("init_path",)] = behavior.init_path
    cloning = behavior.behavioral_cloning
    if cloning and cloning.teacher:
        inputs[("behavioral_cloning", "teacher")] = cloning.teacher
    return inputs


def _is_unwanted(path: Path, build_folder: Path) -> bool:
    is_game_data = path.relative_to(build_folder).parts[0].endswith("_Data")
    if is_game_data:
        return False
    return any(map(path.match, _EXCLUDED)) or _holds_token(path)


def _holds_token(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _MAX_TOKEN_FILE_BYTES:
        return False
    text = path.read_text("utf-8-sig", errors="replace")
    return bool(public_token_name(text.strip()))


def _ship_input(package: Package, path: Path, under: str) -> str:
    if path.is_dir():
        package.add_files(path, (each.path for each in read_recordings(path)), under=under)
        return under
    package.add_files(path.parent, [path], under=under)
    return f"{under}/{path.name}"


def _ship_opponent(package: Package, path: Path, under: str) -> str:
    """Ship only the models of a run. A path that is not on this machine is on the cluster."""
    if not path.is_dir():
        return _ship_input(package, path, under) if path.exists() else path.as_posix()
    run = StoredRun(path)
    package.add_files(path, run.models().values(), under=f"{under}/{run.name}")
    return f"{under}/{run.name}"


def _set_nested(section: dict[str, Any], keys: tuple[str, ...], value: object) -> None:
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
