"""Finding plugins: installed entry points, and `module:Class` in the working folder.

`docs/reference/plugin-api.md` explains each kind. Importing a module runs it, so a `module:Class`
is loaded only if this process's user has named it. A name in a checkpoint or a stored run is not
enough, since people share those files.
"""

import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from trainer_service.core.errors import CorralError

TRUST_VARIABLE = "CORRAL_PLUGINS"
"""Lists, with commas, each `module:Class` that a stored run may load."""

_LOCAL_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_trusted: set[str] = set()


def is_local(name: object) -> bool:
    """Whether a name has the form `module:Class`."""
    return isinstance(name, str) and bool(_LOCAL_NAME.fullmatch(name))


def trust(names: Iterable[str]) -> None:
    """Allow plugins to be imported. The names must come from the user's own file or command."""
    _trusted.update(filter(is_local, names))


def trusted() -> list[str]:
    """List each `module:Class` that may be imported."""
    listed = map(str.strip, os.environ.get(TRUST_VARIABLE, "").split(","))
    return sorted(_trusted.union(filter(is_local, listed)))


def search_folder(folder: Path) -> None:
    """Let imports find modules in a folder. It is searched last, so that it shadows no module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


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
        """Import a plugin by its entry-point name, or as `module:Class`.

        Raises:
            CorralError: The plugin is not installed or not trusted, or cannot be imported.
        """
        if is_local(name):
            if name not in trusted():
                raise CorralError(
                    f"The {self.noun} {name!r} is named only by a stored run or checkpoint, so it "
                    f"is not imported. If you trust it, set {TRUST_VARIABLE}={name}, or give the "
                    "configuration's file on the command line."
                )
            search_folder(Path.cwd())
            entry_point = EntryPoint(name, name, self.group)
        elif name in _installed(self.group):
            entry_point = _installed(self.group)[name]
        else:
            installed = ", ".join(self.names) or "none"
            raise CorralError(f"No {self.noun} {name!r} is installed. Installed are: {installed}.")
        try:
            return entry_point.load()
        except Exception as error:
            raise CorralError(f"The {self.noun} {name!r} cannot be loaded: {error!r}.") from None

    def settings_type(self, name: str) -> Any:
        """Return the class that reads a plugin's settings, or None if it may not be imported.

        Raises:
            ValueError: The plugin cannot be loaded. Pydantic adds the setting's line.
        """
        if is_local(name) and name not in trusted():
            return None
        try:
            return self.load(name).settings_type
        except CorralError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        except AttributeError:
            raise ValueError(
                f"{name} is no {self.noun}. Subclass the base class in corral.plugins"
            ) from None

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


ALGORITHMS = PluginKind("corral.algorithms", "algorithm")
REWARD_SIGNALS = PluginKind("corral.reward_signals", "reward signal")
ENCODERS = PluginKind("corral.encoders", "encoder")
SIDE_CHANNELS = PluginKind("corral.side_channels", "side channel")
STATS_WRITERS = PluginKind("corral.stats_writers", "stats writer")
