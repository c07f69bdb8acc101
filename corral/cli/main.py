"""The `corral` command group, and how errors are reported."""

from typing import Any

import click
from typing_extensions import override

from corral.cli.commands.models.evaluate import evaluate
from corral.cli.commands.models.export import export
from corral.cli.commands.models.inspect import inspect
from corral.cli.commands.models.push import push
from corral.cli.commands.runs.compare import compare
from corral.cli.commands.runs.control import checkpoint, pause, resume, set_parameter, stop, unset
from corral.cli.commands.runs.pull import pull
from corral.cli.commands.runs.stats import diagnose, stats, workers
from corral.cli.commands.runs.ui import ui
from corral.cli.commands.runs.watch import watch
from corral.cli.commands.training.check import check
from corral.cli.commands.training.distill import distill
from corral.cli.commands.training.init import init
from corral.cli.commands.training.play import play
from corral.cli.commands.training.submit import submit
from corral.cli.commands.training.train import learner, train
from corral.cli.commands.training.tune import tune
from corral.cli.commands.training.worker import worker
from corral.cli.display.logs import show_logs
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable


class _CommandGroup(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Grouped by purpose, not sorted.

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].endswith((".yaml", ".yml")):
            ctx.fail(f"A command must come first, as in: corral train {command_line(args[:1])}")
        return super().parse_args(ctx, args)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits quietly, as `| head` expects.
        except (CorralError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_CommandGroup,
    commands=[
        *(init, train, tune, distill, submit, learner, worker),
        *(ui, watch, stats, diagnose, workers),
        *(pause, resume, checkpoint, stop, set_parameter, unset, pull),
        *(check, inspect, export, evaluate, compare, push, play),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="corral", prog_name="corral")
def cli() -> None:
    """Train Unity ML-Agents environments."""
    show_logs()
