"""`corral play`: play a built-in scene as a Unity player would."""

from functools import partial

import click
import cloup

from corral.cli.completion import complete_scene, scene_names
from corral.cli.help_layout import examples

_UNITY_EDITOR_PORT = 5004  # fixed in Unity's package


@cloup.command(epilog=examples("corral play ball", "corral play ball --mlagents-port 6001"))
@cloup.argument(
    "name", shell_complete=complete_scene, help=f"A built-in scene: {', '.join(scene_names())}."
)
@cloup.option(
    "--mlagents-port",
    "port",
    type=click.IntRange(1, 65535),
    default=_UNITY_EDITOR_PORT,
    show_default=True,
    metavar="PORT",
    help="Connect to the trainer on this port. The default is the port that the Editor uses.",
)
# A trainer passes these to any build, so a one-line script around this command can be an --env.
@cloup.option("-nographics", is_flag=True, hidden=True, expose_value=False)
@cloup.option("-batchmode", is_flag=True, hidden=True, expose_value=False)
@cloup.option("-logFile", hidden=True, expose_value=False)
def play(name: str, port: int) -> None:
    """Play a built-in scene in place of Unity.

    First start a trainer on this machine, such as `corral train` without --env. Running this
    command in another terminal is then like pressing Play in the Editor.
    """
    from workers.scenes import unity_client
    from workers.scenes.catalog import find_scene
    from workers.scenes.simulation import Simulation

    make_simulation = partial(Simulation, find_scene(name))
    unity_client.play(make_simulation, port)
