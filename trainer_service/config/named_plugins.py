"""Listing the plugins that a configuration names, before or after it is validated."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainer_service.core import plugins


def find_local_plugins(data: Mapping[str, Any]) -> dict[str, plugins.PluginKind]:
    """Return each `module:Class` in a configuration, which may be malformed, with its kind."""
    return {name: kind for kind, name in _candidates(data) if plugins.is_local(name)}


def _candidates(data: Mapping[str, Any]) -> Iterator[tuple[plugins.PluginKind, Any]]:
    yield from ((plugins.STATS_WRITERS, name) for name in _section(data, "stats_writers"))
    channels = _section(_section(data, "env_settings"), "side_channels")
    yield from ((plugins.SIDE_CHANNELS, name) for name in channels)
    listed = _section(data, "behaviors")
    for behavior in (_section(data, "default_settings"), *(_section(listed, n) for n in listed)):
        yield plugins.ALGORITHMS, behavior.get("trainer_type")
        signals = _section(behavior, "reward_signals")
        yield from ((plugins.REWARD_SIGNALS, name) for name in signals)
        for owner in (behavior, *(_section(signals, name) for name in signals)):
            yield plugins.ENCODERS, _section(owner, "network_settings").get("vis_encode_type")


def _section(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := data.get(key), Mapping) else {}
