"""A short name for a build and its arguments, which is the same on every machine."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trainer_service.core.errors import CorralError
from workers.envs.registry import is_build
from workers.envs.unity.executable import find_executable
from workers.plan import PlayerPlan

# The scripts, scenes and prefabs. A player writes its timers into the data folder, so the other
# files there do not count.
_CODE = ("GameAssembly.*", "../Frameworks/GameAssembly.*")
_DATA = ("Managed/*.dll", "level*", "*.assets", "globalgamemanagers", "data.unity3d")
_MAX_BYTES_PER_FILE = 16 << 20


def fingerprint(plan: PlayerPlan) -> str:
    """Return `FILES` or `FILES+ARGUMENTS` in hexadecimal, or nothing for the Editor."""
    env = plan.env
    if env.env_path is None:
        return ""
    if is_build(env.env_path):
        name = _hash_build(env.env_path, plan.working_dir)[:8]
    else:
        name = hashlib.sha256(os.fsencode(env.env_path)).hexdigest()[:8]
    if not env.env_args:
        return name
    arguments = b"\0".join(map(os.fsencode, env.env_args))
    return f"{name}+{hashlib.sha256(arguments).hexdigest()[:4]}"


def _hash_build(env_path: str, working_dir: Path) -> str:
    digest = hashlib.sha256()
    with suppress(CorralError, OSError):  # Starting the player reports a missing build.
        for path in _build_files(env_path, working_dir):
            with path.open("rb") as file:
                digest.update(b"%d " % path.stat().st_size)
                digest.update(file.read(_MAX_BYTES_PER_FILE))
    return digest.hexdigest()


def _build_files(env_path: str, working_dir: Path) -> Iterator[Path]:
    program = find_executable(env_path, working_dir)
    yield program
    yield from _matching_files(program.parent, _CODE)
    yield from _matching_files(program.with_name(f"{program.stem}_Data"), _DATA)
    yield from _matching_files(program.parent / "../Resources/Data", _DATA)  # on macOS


def _matching_files(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    for pattern in patterns:
        files = [path for path in folder.glob(pattern) if path.is_file()]
        yield from sorted(files, key=lambda path: path.name)
