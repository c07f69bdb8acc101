"""From a YAML file and command-line flags to `RunSettings`."""

import logging
import secrets
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer_service.config.document import Document
from trainer_service.config.problems import Flags, describe
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError, NotSupportedError

log = logging.getLogger(__name__)

# ML-Agents ignores unknown keys in these sections, so files that work there may have some.
_LENIENT_SECTIONS = ("network_settings", "completion_criteria", "torch_settings")
_MAX_PROBLEMS_SHOWN = 10


def load_settings(
    path: Path | None, flags: Flags | None = None, *, deterministic: bool = False
) -> RunSettings:
    """Read and check a run's settings, logging a warning for whatever is ignored.

    Args:
        path: An ML-Agents configuration file. Without one, every behaviour gets the defaults.
        flags: Values that override the file's, by section and key.
        deterministic: Set `network_settings.deterministic` for every behaviour.

    Raises:
        CorralError: The settings are invalid. The message says where and why.
    """
    flags = flags or {}
    document = Document(data={"default_settings": {}}) if path is None else Document.read(path)
    if "default" in document.data and "behaviors" not in document.data:
        raise NotSupportedError(f"{path}: the flat format of ML-Agents 0.16 and older")

    data = _overlay(document.data, flags)
    _settle_checkpoint_options(data, flags)
    # Checked alone first, so that a mistake in them is not reported again for every behaviour.
    _validate({"default_settings": data.get("default_settings")}, document, flags)
    forced = {"network_settings": {"deterministic": True}} if deterministic else {}
    _apply_defaults(data, forced)
    return _with_seed(_validate(data, document, flags))


def _overlay(base: Any, top: Any) -> Any:
    """Merge nested mappings into new ones. Where both have a value, the second's wins."""
    if top is None and isinstance(base, dict):
        top = {}  # A section whose lines are all commented out.
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    return base | {key: _overlay(base.get(key), value) for key, value in top.items()}


def _apply_defaults(data: dict[str, Any], forced: dict[str, Any]) -> None:
    defaults = data.get("default_settings")
    if defaults is not None:
        data["default_settings"] = _overlay(defaults, forced)
    if isinstance(behaviors := data.get("behaviors"), dict):
        data["behaviors"] = {}
        for name, own in behaviors.items():
            merged = _overlay(defaults or {}, own)
            if isinstance(merged, dict):
                if merged.pop("framework", None) is not None:
                    log.warning("The setting `framework` of %r is obsolete and ignored.", name)
                merged = _overlay(merged, forced)
            data["behaviors"][name] = merged


def _settle_checkpoint_options(data: dict[str, Any], flags: Flags) -> None:
    """Resolve the options that are obsolete or contradict each other."""
    if isinstance(options := data.get("checkpoint_settings"), dict):
        options = data["checkpoint_settings"] = dict(options)
        options.pop("train_model", None)
        if options.pop("load_model", None):
            options["resume"] = True
        if options.get("resume") and options.get("initialize_from") is not None:
            given = flags.get("checkpoint_settings", {})
            loser = "initialize_from"
            if "initialize_from" in given and "resume" not in given:
                loser = "resume"
            log.warning("Both resume and initialize_from are set; ignoring %s.", loser)
            del options[loser]


def _with_seed(settings: RunSettings) -> RunSettings:
    if settings.env_settings.seed != -1:
        return settings
    env = settings.env_settings.model_copy(update={"seed": secrets.randbelow(10_000)})
    return settings.model_copy(update={"env_settings": env})


def _validate(data: dict[str, Any], document: Document, flags: Flags) -> RunSettings:
    """Validate, first removing from `data` the unknown keys that only deserve a warning."""
    try:
        return RunSettings.model_validate(data)
    except ValidationError as failure:
        errors = failure.errors()

    if fatal := [error for error in errors if not _is_ignorable(error)]:
        lines = dict.fromkeys(describe(error, document, flags) for error in fatal)
        raise CorralError("\n".join(list(lines)[:_MAX_PROBLEMS_SHOWN]))
    for error in errors:
        log.warning("%s It is ignored.", describe(error, document, flags))
        section: Any = data
        for key in error["loc"][:-1]:
            section = section[key]
        section.pop(error["loc"][-1], None)  # Two YAML aliases may share the section.
    return _validate(data, document, flags)


def _is_ignorable(error: ErrorDetails) -> bool:
    keys = error["loc"]
    return error["type"] == "extra_forbidden" and len(keys) > 1 and keys[-2] in _LENIENT_SECTIONS
