"""A short name for a build and its arguments, which is the same on every machine."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer_service.core.errors import CorralError
from workers.envs.registry import is_build
from workers.envs.unity.executable import find_executable
from workers.plan import PlayerPlan

# The scripts, scenes and prefabs. Not all of the data, since a player writes its timers there.
_CODE = ("GameAssembly.*", "../Frameworks/GameAssembly.*")
_DATA = ("Managed/*.dll", "level*", "*.assets", "globalgamemanagers", "data.unity3d")
_MAX_BYTES_PER_FILE = 16 << 20


def fingerprint(plan: PlayerPlan) -> str:
    """Return `FILES` or `FILES+ARGUMENTS` in hexadecimal, or nothing for the Editor."""
    env = plan.env
    if env.env_path is None:
        return ""
    files = hashlib.sha256(b"" if is_build(env.env_path) else os.fsencode(env.env_path))
    with suppress(CorralError, OSError):  # Starting the player reports a missing build.
        for path in _build_files(env.env_path, plan.working_dir) if is_build(env.env_path) else ():
            with path.open("rb") as file:
                files.update(b"%d %b" % (path.stat().st_size, file.read(_MAX_BYTES_PER_FILE)))
    arguments = hashlib.sha256(b"\0".join(map(os.fsencode, env.env_args)))
    return files.hexdigest()[:8] + f"+{arguments.hexdigest()[:4]}" * bool(env.env_args)


def _build_files(env_path: str, working_dir: Path) -> Iterator[Path]:
    yield (program := find_executable(env_path, working_dir))
    data_folders = program.with_name(f"{program.stem}_Data"), program.parent / "../Resources/Data"
    for folder, patterns in ((program.parent, _CODE), *((each, _DATA) for each in data_folders)):
        for pattern in patterns:
            yield from sorted(filter(Path.is_file, folder.glob(pattern)), key=lambda p: p.name)
