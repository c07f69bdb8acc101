"""Migration of the keys and sections of earlier releases of ML-Agents and corral."""

import logging
from typing import Any

from trainer_service.config.base import Settings
from trainer_service.config.parsing.document import Key
from trainer_service.config.parsing.validation import validate
from trainer_service.config.rewards import RewardSignals
from trainer_service.config.run import FORMAT_VERSION
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_RENAMED = {
    "network_settings": {"conditioning_type": "goal_conditioning_type"},
    "self_play": {"play_against_current_self_ratio": "play_against_latest_model_ratio"},
}
_ONLY_IN_STORED_FILES = {
    "max_player_memory",
    "restarts_rate_limit_period_s",
    "num_areas",
    "base_port",
}


class _OldCurriculum(Settings):
    """One behaviour's lessons. Each parameter has one value more than there are thresholds."""

    thresholds: list[float]
    parameters: dict[str, list[float]]
    measure: str = "reward"
    min_lesson_length: int = 1
    signal_smoothing: bool = False


class _OldSections(Settings):
    """The sections that ML-Agents 0.17 and 0.18 had in place of `environment_parameters`."""

    curriculum: dict[str, _OldCurriculum] | None = None
    parameter_randomization: dict[str, Any] | None = None


def migrate_deprecated_keys(data: dict[str, Any]) -> None:
    """Migrate a document in the nested format, in place, and log the changes.

    Malformed sections are left for validation to report.
    """
    _migrate_stored_file(data)
    _migrate_environment_parameters(data)
    for behavior in (data.get("default_settings"), *_section(data, "behaviors").values()):
        if not isinstance(behavior, dict):
            continue
        _drop(behavior, "framework", "it is obsolete")
        _drop_spare_updates(_section(behavior, "hyperparameters"))
        _rename_old_keys(behavior)
        _normalize_signal_case(_section(behavior, "reward_signals"))
        for signal in _section(behavior, "reward_signals").values():
            if isinstance(signal, dict):
                _rename_old_keys(signal)
                _migrate_encoding_size(signal)
                _drop(_section(signal, "network_settings"), "memory", "a signal has no memory")


def _migrate_stored_file(data: dict[str, Any]) -> None:
    if "format_version" in data:
        key, version = _pop_entry(data, "format_version")
        if version not in range(2, FORMAT_VERSION + 1):
            raise CorralError(f"{key.origin}: written by a newer corral. Upgrade to read it.")
        return
    # Format 1 spelled out every setting, so its `hwc` is its default and not the user's choice.
    env = _section(data, "env_settings")
    if env.keys() >= _ONLY_IN_STORED_FILES and env.get("uncompressed_image_order") == "hwc":
        del env["uncompressed_image_order"]


def _section(data: dict[str, Any], name: str) -> dict[str, Any]:
    section = data.get(name)
    return section if isinstance(section, dict) else {}


def _pop_entry(section: dict[Any, Any], name: str) -> tuple[Key, Any]:
    """Remove an entry, and return its `Key`, which has the origin, and its value."""
    key = next(key for key in section if key == name)
    return key, section.pop(name)


def _drop(section: dict[str, Any], name: str, reason: str) -> None:
    if name in section:
        key, value = _pop_entry(section, name)
        if value is not None:
            log.warning("%s: ignored, since %s.", key.origin, reason)


def _drop_spare_updates(hyperparameters: dict[str, Any]) -> None:
    if hyperparameters.get("spare_updates") == 0:  # as in the files that SAC's runs stored
        del hyperparameters["spare_updates"]
    _drop(hyperparameters, "spare_updates", "only steps_per_update sets how often SAC learns")


def _rename_old_keys(parent: dict[str, Any]) -> None:
    for name, renamed in _RENAMED.items():
        section = _section(parent, name)
        for old, new in renamed.items():
            if new in section:
                _drop(section, old, f"{new!r} is given too")
            elif old in section:
                key, value = _pop_entry(section, old)
                section[Key(new, key.origin)] = value
                log.warning("%s: read as %r, which is its name today.", key.origin, new)


def _normalize_signal_case(signals: dict[str, Any]) -> None:
    names = {name.lower(): name for name in RewardSignals.model_fields}
    for written in list(signals):
        is_exact = written in RewardSignals.model_fields
        name = written if is_exact else names.get(written.lower(), written)
        if name not in signals:
            key, signal = _pop_entry(signals, written)
            signals[Key(name, key.origin)] = signal


def _migrate_encoding_size(signal: dict[str, Any]) -> None:
    if "encoding_size" not in signal:
        return
    key, size = _pop_entry(signal, "encoding_size")
    if signal.get("network_settings") is None:
        signal["network_settings"] = {Key("hidden_units", key.origin): size}
    elif size not in (None, _section(signal, "network_settings").get("hidden_units")):
        log.warning("%s: ignored beside network_settings. Use its 'hidden_units'.", key.origin)


def _migrate_environment_parameters(data: dict[str, Any]) -> None:
    present = [name for name in _OldSections.model_fields if name in data]
    sections: dict[Any, Any] = dict(_pop_entry(data, name) for name in present)
    old = validate(_OldSections, dict(sections))
    for key, section in sections.items():
        if section:
            log.info("%s: read as environment_parameters, which has taken its place.", key.origin)
    parameters = {}
    curricula: dict[Any, Any] = _section(sections, "curriculum")
    for behavior, curriculum in curricula.items():
        assert old.curriculum is not None
        for name in curriculum["parameters"]:
            parameters[name] = {"curriculum": _to_lessons(name, behavior, old.curriculum[behavior])}
    samplers = _section(sections, "parameter_randomization")
    _drop(samplers, "resampling-interval", "a player now draws a value whenever it reads one")
    parameters |= {name: _to_sampler(sampler) for name, sampler in samplers.items()}
    if parameters:
        data["environment_parameters"] = parameters | _section(data, "environment_parameters")


def _to_lessons(name: Key, behavior: Key, old: _OldCurriculum) -> list[dict[str, Any]]:
    values = old.parameters[name]
    if len(values) != len(old.thresholds) + 1:
        raise CorralError(f"{name.origin}: expected one value more than there are thresholds.")
    shared = old.model_dump(exclude={"thresholds", "parameters"})
    shared[Key("behavior", behavior.origin)] = str(behavior)
    criteria: list[Any] = [shared | {"threshold": threshold} for threshold in old.thresholds]
    criteria.append(None)  # The last lesson never ends.
    return [
        {"name": f"Lesson{number}", "value": value, "completion_criteria": criteria[number]}
        for number, value in enumerate(values)
    ]


def _to_sampler(old: Any) -> Any:
    if not (isinstance(old, dict) and "sampler-type" in old):
        return old
    key, kind = _pop_entry(old, "sampler-type")
    return {Key("sampler_type", key.origin): kind, "sampler_parameters": old}
