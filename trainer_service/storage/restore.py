"""What a run that is resumed finds in its folder."""

from contextlib import suppress
from dataclasses import replace

from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.unity_package import UnityPackage
from trainer_service.storage.checkpoint import Checkpoint, read_newest
from trainer_service.storage.metadata import find_checkpoints
from trainer_service.storage.mlagents import runs as mlagents
from trainer_service.storage.run_folder import RunFolder


def read_resume_points(folder: RunFolder, settings: RunSettings) -> list[Checkpoint]:
    """Read the newest whole checkpoint of each behaviour that is still configured.

    Args:
        folder: The run's, which must have been claimed.
        settings: The run's.

    Returns:
        The checkpoints in the order in which they were saved. The last speaks for the whole run.

    Raises:
        CorralError: A behaviour has checkpoints, and none can be used.
    """
    checkpoints = []
    for name, stem in folder.stems.items():
        is_configured = name in settings.behaviors or settings.default_settings
        if is_configured and (newest := read_newest(folder.path / stem)):
            if mlagents.newest_step(folder.path / stem) > newest.metadata.step:
                continue  # ML-Agents has trained it further since.
            spec = replace(newest.metadata.spec, name=name)
            if newest.metadata.format_version == 1:
                spec = replace(spec, package=_package_of_format_1(folder))
            metadata = newest.metadata.model_copy(update={"spec": spec})
            checkpoints.append(newest._replace(metadata=metadata))
            if not settings.checkpoint_settings.inference:
                _set_aside_newer(newest)
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.metadata.elapsed_s)


def _package_of_format_1(folder: RunFolder) -> UnityPackage:
    """Format 1 kept no package version, and kept the order of images only in the configuration."""
    with suppress(CorralError, LookupError, TypeError):
        if read_document(folder.configuration)["env_settings"]["uncompressed_image_order"] == "chw":
            return UnityPackage(image_order_override="chw")
    return UnityPackage()


def _set_aside_newer(checkpoint: Checkpoint) -> None:
    """Those are damaged, and would otherwise be kept in place of the ones to come."""
    found = find_checkpoints(checkpoint.path.parent)
    for path in found[found.index(checkpoint.path) + 1 :]:
        try:
            path.replace(path.with_suffix(".damaged"))
        except OSError as error:
            raise CorralError(f"Cannot rename the damaged {path}: {error.strerror}.") from None
