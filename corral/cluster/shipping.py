"""Putting a user's files into a job's package, and pointing the settings at them."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from corral.cluster.package import Package, files_in, is_not_source
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.demos.library import read_recordings
from trainer_service.transport.tokens import public_token_name
from workers.envs.registry import is_build
from workers.envs.unity.executable import NoBuildError, find_executable

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
# Unity's own names for what a build does not need, then what should never leave the machine.
_NOT_OF_A_BUILD = (
    "*_DoNotShip",
    "*_BackUpThisFolder_*",
    "results",
    ".*",
    "token",
    "*.pem",
    "*.key",
)
_MAX_TOKEN_FILE_BYTES = 128


def find_local_build(env_path: str) -> Path | None:
    """Return the Linux build that `--env` names, if that is on this machine.

    Args:
        env_path: `--env`.

    Raises:
        CorralError: It is here but for another system, or it can be neither here nor there.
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
    """Add the folder that a build is in, and return the `--env` for the job.

    Args:
        package: The job's.
        executable: From `find_local_build`.
        secrets: Files to leave out, should they lie there.

    Raises:
        TooLargeError: It does not fit.
        CorralError: It has no folder of its own.
    """
    folder = executable.parent
    if Path.home().resolve().is_relative_to(folder.resolve()):
        raise CorralError(f"A build is shipped with its folder, so move it out of {folder}.")
    private = {path.resolve() for path in secrets}

    def is_left_out(path: Path) -> bool:
        is_games = path.relative_to(folder).parts[0].endswith("_Data")
        is_unwanted = not is_games and (any(map(path.match, _NOT_OF_A_BUILD)) or _holds_token(path))
        if verdict := is_unwanted or path.resolve() in private:
            log.info("Leaving out %s.", path)
        return verdict

    try:
        files = list(files_in(folder, is_left_out))
    except OSError as error:
        raise CorralError(f"Cannot ship {error.filename}: {error.strerror}.") from None
    log.info("Packing %s, with %d file(s).", folder, len(files))
    package.add_files(folder, files, under="build")
    return f"build/{executable.name}"


def ship_gym_module(package: Package, env_path: str) -> None:
    """Add the user's own module of `gym:MODULE:ID`, if it is in the working folder.

    Args:
        package: The job's.
        env_path: `--env`.
    """
    match env_path.split(":"):
        case ["gym", module, _]:
            here, top = Path.cwd(), module.partition(".")[0]
            if (here / f"{top}.py").is_file():
                package.add_files(here, [here / f"{top}.py"], under=".")
            elif top.isidentifier() and (here / top).is_dir():
                package.add_files(here, files_in(here / top, is_not_source), under=".")


def ship_settings(package: Package, settings: RunSettings, env_path: str) -> None:
    """Add the settings as one file, with the recordings and the checkpoints that they name.

    Args:
        package: The job's.
        settings: As they were checked here.
        env_path: `--env` as the nodes are to read it.
    """
    data = yaml.safe_load(settings.to_yaml())
    data["env_settings"]["env_path"] = env_path
    sections = [(data["behaviors"][name], own) for name, own in settings.behaviors.items()]
    if settings.default_settings is not None:
        sections.append((data["default_settings"], settings.default_settings))

    shipped: dict[Path, str] = {}
    for section, behavior in sections:
        inputs = dict(behavior.demo_paths)
        if behavior.init_path and behavior.init_path.is_file():  # Any other is the cluster's own.
            inputs["init_path",] = behavior.init_path
        for keys, path in inputs.items():
            if path.exists():  # A behaviour that lacks its demo has been warned of.
                if path not in shipped:
                    shipped[path] = _ship_input(package, path, f"inputs/{len(shipped)}")
                _set(section, keys, shipped[path])
    package.add_text(CONFIG, yaml.safe_dump(data, sort_keys=False))


def _holds_token(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size <= _MAX_TOKEN_FILE_BYTES
    return is_small and bool(
        public_token_name(path.read_text("utf-8-sig", errors="replace").strip())
    )


def _ship_input(package: Package, path: Path, under: str) -> str:
    if path.is_dir():
        package.add_files(path, (each.path for each in read_recordings(path)), under=under)
        return under
    package.add_files(path.parent, [path], under=under)
    return f"{under}/{path.name}"


def _set(section: dict[str, Any], keys: tuple[str, ...], value: str) -> None:
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
