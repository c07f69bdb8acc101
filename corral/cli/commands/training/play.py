"""`corral play`: play a built-in scene as a Unity player would."""

from functools import partial

import click

from workers.envs.unity.environment import EDITOR_PORT
from workers.scenes import unity_client
from workers.scenes.catalog import SCENES, find_scene
from workers.scenes.simulation import Simulation


@click.command(
    short_help="Play a built-in scene as a Unity player would.",
    help=f"Play the built-in scene NAME ({', '.join(SCENES)}) over Unity's protocol, for a trainer "
    "that is already listening on this machine.",
)
@click.argument("name")
@click.option(
    "--mlagents-port",
    "port",
    type=click.IntRange(1, 65535),
    default=EDITOR_PORT,
    show_default=True,
    help="The trainer's port.",
)
# A trainer passes these to any build, so a one-line script around this command can be an --env.
@click.option("-nographics", is_flag=True, hidden=True, expose_value=False)
@click.option("-batchmode", is_flag=True, hidden=True, expose_value=False)
@click.option("-logFile", hidden=True, expose_value=False)
def play(name: str, port: int) -> None:
    unity_client.play(partial(Simulation, find_scene(name)), port)
