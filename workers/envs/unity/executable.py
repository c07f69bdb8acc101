"""Finding the program inside a Unity build."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from trainer_service.core.errors import CorralError

_BUILD_SUFFIX = re.compile(r"\.(app|exe|x86_64|x86)$")
_SYSTEM_NAMES = {"darwin": "macOS", "win32": "Windows", "linux": "Linux"}


class NoBuildError(CorralError):
    """There is no build at a path, for any operating system."""


def find_executable(env_path: str, working_dir: Path, platform: str = sys.platform) -> Path:
    """Resolve `--env` as ML-Agents does, so that one command line works on every system.

    Args:
        env_path: The build, with any system's suffix or none.
        working_dir: The base of a relative path.

    Raises:
        CorralError: There is no build for this system at the path, or the build is not executable.
    """
    given = working_dir / os.path.expanduser(env_path.strip())  # noqa: PTH111
    stem = Path(_BUILD_SUFFIX.sub("", str(given)))
    executable = _first_file(stem, platform)
    if executable is None:
        for other, system in _SYSTEM_NAMES.items():
            if _first_file(stem, other):
                needed = _SYSTEM_NAMES.get(platform, platform)
                raise CorralError(f"The build at {given} is for {system}, not for {needed}.")
        hint = ""
        if os.path.isdir(given):  # noqa: PTH112
            hint = " That path is a folder; name the program inside it."
        raise NoBuildError(f"There is no Unity build at {given}.{hint}")
    if platform != "win32" and not os.access(executable, os.X_OK):
        raise CorralError(f"{executable} is not executable. If it is the game, run chmod +x on it.")
    return executable


def _first_file(stem: Path, platform: str) -> Path | None:
    # Unlike Path.is_file, this does not raise for a folder that may not be read.
    return next(filter(os.path.isfile, _candidates(stem, platform)), None)


def _candidates(stem: Path, platform: str) -> Iterator[Path]:
    if platform == "darwin":
        programs = Path(f"{stem}.app", "Contents", "MacOS")
        yield programs / stem.name
        yield from sorted(programs.glob("[!.]*"))
    elif platform == "win32":
        yield Path(f"{stem}.exe")
        for program in sorted(stem.glob("*.exe")):
            if not program.match("UnityCrashHandler*"):
                yield program
    else:
        yield from (Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem)
