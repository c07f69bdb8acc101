"""The built-in scenes, by name."""

from pathlib import Path

from trainer_service.core.errors import CorralError
from workers.scenes.ball import Ball
from workers.scenes.cliff import Cliff
from workers.scenes.ferry import Ferry
from workers.scenes.orchard import Orchard
from workers.scenes.scene import Scene
from workers.scenes.signpost import Signpost

PREFIX = "builtin:"
SCENES: dict[str, type[Scene]] = {
    "ball": Ball,
    "cliff": Cliff,
    "ferry": Ferry,
    "orchard": Orchard,
    "signpost": Signpost,
}


def find_scene(name: str) -> type[Scene]:
    """Look a scene up.

    Args:
        name: With or without `builtin:`.

    Raises:
        CorralError: There is none of that name.
    """
    name = name.removeprefix(PREFIX)
    if name not in SCENES:
        raise CorralError(f"There is no built-in scene {name!r}. There are: {', '.join(SCENES)}.")
    return SCENES[name]


def find_config(name: str) -> Path:
    """Return the configuration that solves a scene.

    Args:
        name: With or without `builtin:`.

    Raises:
        CorralError: There is no scene of that name.
    """
    find_scene(name)
    return Path(__file__).with_name(f"{name.removeprefix(PREFIX)}.yaml")
