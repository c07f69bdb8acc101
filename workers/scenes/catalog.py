"""The built-in scenes, by name."""

from pathlib import Path

from trainer_service.core.errors import CorralError
from workers.scenes.ball import Ball
from workers.scenes.cliff import Cliff
from workers.scenes.drawbridge import Drawbridge
from workers.scenes.fencing import Fencing
from workers.scenes.ferry import Ferry
from workers.scenes.orchard import Orchard
from workers.scenes.scene import Scene
from workers.scenes.signpost import Signpost

PREFIX = "builtin:"
SCENES: dict[str, type[Scene]] = {
    "ball": Ball,
    "cliff": Cliff,
    "drawbridge": Drawbridge,
    "fencing": Fencing,
    "ferry": Ferry,
    "orchard": Orchard,
    "signpost": Signpost,
}


def find_scene(name: str) -> type[Scene]:
    """Look up a scene by name.

    Args:
        name: With or without `builtin:`. An optional `=A,B` suffix gives each team a Behavior Name,
            so that a configuration for another game can be tried out.

    Raises:
        CorralError: There is no scene of that name.
    """
    name, _, behaviors = name.removeprefix(PREFIX).partition("=")
    if name not in SCENES:
        raise CorralError(f"There is no built-in scene {name!r}. There are: {', '.join(SCENES)}.")
    scene = SCENES[name]
    names = tuple(behaviors.split(","))
    if len(names) > scene.teams:
        raise CorralError(f"The scene {name} has {scene.teams} team(s), not {len(names)}.")
    if not behaviors:
        return scene
    return type(scene.__name__, (scene,), {"names": names})


def find_config(name: str) -> Path:
    """Return the configuration that solves a scene. `name` and errors are as for `find_scene`."""
    find_scene(name)
    scene_name = name.removeprefix(PREFIX).partition("=")[0]
    return Path(__file__).with_name(f"{scene_name}.yaml")
