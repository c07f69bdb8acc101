"""`corral inspect`: describe a demonstration, a checkpoint or a model."""

from pathlib import Path

import click
import cloup

from corral.cli.help_layout import examples
from trainer_service.core.output.logs import printable


@cloup.command(
    epilog=examples("corral inspect results/first/Ball.onnx", "corral inspect Demos/Expert.demo")
)
@cloup.argument(
    "file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An .onnx model, a .safetensors checkpoint or a .demo recording.",
)
def inspect(file: Path) -> None:
    """Describe a model, a checkpoint or a demonstration.

    The description shows which behavior and sensors the file is for. For a model, it also shows
    which of Unity's inference engines can run it.
    """
    from corral.cli.display.file_summary import describe_file

    click.echo(printable(describe_file(file)))
