"""A stored run's `configuration.yaml`, and the command that resumes the run."""

import threading
from pathlib import Path
from typing import NamedTuple

from trainer_service.config.loading import load_configuration
from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import without_warnings
from trainer_service.runs.reading.files import check_inside
from trainer_service.runs.run_folder import RunFolder

_DAMAGE = (
    "configuration.yaml is damaged. The curves and models do not depend on it.\n{error}\n"
    "Mend the file, or name the run's own YAML file when you resume, which writes it again."
)
_SILENCING = threading.Lock()  # `without_warnings` acts on the whole process.


class CheckedSettings(NamedTuple):
    """A run's settings, or else what is wrong with their file and what to do about that.

    A run that has not written its settings yet has neither.
    """

    settings: RunSettings | None = None
    damage: str = ""


def check_settings(folder: RunFolder) -> CheckedSettings:
    """Read the settings without logging their warnings, or else describe the file's damage."""
    try:
        return CheckedSettings(_read_intact(check_inside(folder, folder.configuration)))
    except CorralError as error:
        return CheckedSettings(damage=_DAMAGE.format(error=error))


def resume_command(folder: RunFolder, settings: RunSettings, *, has_own_flags: bool) -> str:
    """Return a command that continues the run from any working folder.

    Args:
        has_own_flags: Whether the run has a record of its flags. Without that record, the command
            names the program that it will start, which the user may never have seen.
    """
    env = settings.env_settings
    words = ["corral", "train", "--resume", "--run-id", folder.path.name]
    words += ["--results-dir", str(folder.path.parent)]
    if env.env_path and not has_own_flags:
        words += ["--env", env.env_path]
        if env.env_args:
            words += ["--env-args", *env.env_args]
    return command_line(words)


def _read_intact(path: Path) -> RunSettings:
    if not path.is_file():
        raise CorralError(f"{path} is missing.")
    with _SILENCING, without_warnings():
        settings = load_configuration(path).settings
        # Both trainers write this section after the sections that describe the training.
        if "checkpoint_settings" not in read_document(path):
            raise CorralError(f"{path} has been cut short.")
    return settings
