"""Plugin discovery through entry points. `docs/plugins.md` explains each kind of plugin."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from trainer_service.core.errors import CorralError


@cache
def _installed(group: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=group)}


class PluginKind(NamedTuple):
    """One entry-point group. A plugin is not imported until a setting names it."""

    group: str
    noun: str

    @property
    def names(self) -> list[str]:
        """The names of the installed plugins, sorted."""
        return sorted(_installed(self.group))

    def load(self, name: str) -> Any:
        """Import a plugin by its entry-point name.

        Raises:
            CorralError: The plugin is not installed, or cannot be imported.
        """
        if name not in self.names:
            installed = ", ".join(self.names) or "none"
            raise CorralError(f"No {self.noun} {name!r} is installed. Installed are: {installed}.")
        try:
            return _installed(self.group)[name].load()
        except Exception as error:
            raise CorralError(f"The {self.noun} {name!r} cannot be loaded: {error!r}.") from None

    def make(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        """Import a plugin and call it with corral's `arguments` and the user's `options`.

        Raises:
            CorralError: The plugin is not installed, or raised an exception.
        """
        factory = self.load(name)
        try:
            return factory(*arguments, **options)
        except CorralError:
            raise
        except Exception as error:
            raise CorralError(f"The {self.noun} {name!r} cannot start: {error!r}.") from None


REWARD_SIGNALS = PluginKind("corral.reward_signals", "reward signal")
ENCODERS = PluginKind("corral.encoders", "encoder")
SIDE_CHANNELS = PluginKind("corral.side_channels", "side channel")
STATS_WRITERS = PluginKind("corral.stats_writers", "stats writer")
