"""The one order in which a run's settings are overlaid."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from corral.runtime.options.values import behavior_overrides, overrides
from corral.runtime.request import RunRequest
from corral.runtime.settings.auto_flag import AutoFlag
from corral.runtime.settings.remembered import NOTHING_REMEMBERED, Remembered
from trainer_service.config.loading import Configuration, Draft, load_configuration
from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.parsing.assignments import Assignment, apply_assignment, key_of
from trainer_service.config.run import CheckpointSettings
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.output.logs import without_warnings
from workers.envs.registry import kind_of

log = logging.getLogger(__name__)

_LOCATING_KEYS = {"results_dir", "run_id", "resume", "load_model", "inference"}


def overlay_settings(
    request: RunRequest,
    auto: AutoFlag,
    stored_configuration: Path | None = None,
    remembered: Remembered = NOTHING_REMEMBERED,
) -> Configuration:
    """Overlay each source of settings on those before it, and validate the result.

    Args:
        stored_configuration: The `configuration.yaml` of the run, if the run is resumed.

    Raises:
        CorralError: The settings are invalid. The message cites the line or the flag.
    """
    uses_stored = request.config is None and stored_configuration is not None

    # 1. The file. A key that no source writes gets its default from `RunSettings`.
    if uses_stored:
        log.info("Using the run's own configuration, %s.", stored_configuration)
    file = stored_configuration if uses_stored else _users_file(request)
    draft = Draft(file)

    # 2. `--set`, from earlier commands and then from this command.
    draft.assign(remembered.assignments)
    draft.assign(request.assignments)

    # 3. The flags, from earlier commands and then from this command.
    if uses_stored:  # The folder may have moved, and its file says how the run was last started.
        location = locate_run(request).model_dump(include=_LOCATING_KEYS)
        draft.override({"checkpoint_settings": location})
    options = remembered.options | request.options
    draft.override(overrides(options))

    # 4. `--auto`, which removes the file's tuning. A stored file already shows its effect.
    if auto.is_given or not uses_stored:
        set_aside = auto.apply(draft.data)
        if set_aside and (request.config or uses_stored):
            name = file if isinstance(file, Path) else "the configuration"
            log.info("--auto sets aside these keys of %s: %s.", name, ", ".join(set_aside))

    # A stored file may be someone else's, so it cannot name a module to import.
    users_own = _assigned_documents(request.assignments) if uses_stored else [draft.data]
    for document in users_own:
        plugins.trust(find_local_plugins(document))

    # 5. Each behaviour over `default_settings`, and then the flags for every behaviour.
    return draft.validate(behavior_overrides(options))


def locate_run(request: RunRequest) -> CheckpointSettings:
    """Read only the settings that say which run is meant, since the others may depend on it."""
    section = "checkpoint_settings"
    flags = {section: overrides(request.options).get(section, {})}
    assignments = [each for each in request.assignments if key_of(each).startswith(f"{section}.")]
    with without_warnings():
        written = request.read_config().get(section)
        if not isinstance(written, dict):
            written = {}
        document = {section: {key: written[key] for key in written if key in _LOCATING_KEYS}}
        try:
            configuration = load_configuration(document, flags, assignments=assignments)
        except CorralError:
            # The whole file gives the same error, with the number of the line.
            load_configuration(request.config, flags, assignments=assignments)
            raise
    return configuration.settings.checkpoint_settings


def _users_file(request: RunRequest) -> Path | dict[str, Any] | None:
    """Return CONFIG, or else the file that comes with the environment, if there is one."""
    if request.config is not None:
        return request.config
    env_path = overrides(request.options).get("env_settings", {}).get("env_path")
    return kind_of(env_path).find_config(env_path or "")


def _assigned_documents(assignments: Sequence[Assignment]) -> list[dict[str, Any]]:
    """Return a document for each `--set`, which holds only what that `--set` writes."""
    documents = []
    for assignment in assignments:
        document: dict[str, Any] = {}
        with suppress(CorralError):
            apply_assignment(document, assignment)
            documents.append(document)
    return documents
