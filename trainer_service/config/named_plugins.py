"""Listing the plugins that a configuration names, before or after it is validated."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer_service.core import plugins


def find_local_plugins(data: Mapping[str, Any]) -> dict[str, plugins.PluginKind]:
    """Return each `module:Class` in a configuration, which may be malformed, with its kind."""
    return {name: kind for kind, name in _candidates(data) if plugins.is_local(name)}


def _candidates(data: Mapping[str, Any]) -> Iterator[tuple[plugins.PluginKind, Any]]:
    """Yield each name that stands where a plugin's name may stand."""
    for name in _section(data, "stats_writers"):
        yield plugins.STATS_WRITERS, name
    for name in _section(_section(data, "env_settings"), "side_channels"):
        yield plugins.SIDE_CHANNELS, name
    for behavior in [_section(data, "default_settings"), *_subsections(data, "behaviors")]:
        yield plugins.ALGORITHMS, behavior.get("trainer_type")
        for name in _section(behavior, "reward_signals"):
            yield plugins.REWARD_SIGNALS, name
        for owner in [behavior, *_subsections(behavior, "reward_signals")]:
            yield plugins.ENCODERS, _section(owner, "network_settings").get("vis_encode_type")


def _subsections(data: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    section = _section(data, key)
    return [_section(section, name) for name in section]


def _section(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = data.get(key)
    return section if isinstance(section, Mapping) else {}
