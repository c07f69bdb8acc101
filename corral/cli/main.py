"""The `corral` command group, and how errors are reported."""

from typing import Any

import click
import cloup
from typing_extensions import override

from corral.cli.commands.completion import completion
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
from corral.cli.commands.training.exploit import exploit
from corral.cli.commands.training.init import init
from corral.cli.commands.training.play import play
from corral.cli.commands.training.submit import submit
from corral.cli.commands.training.train import learner, train
from corral.cli.commands.training.tune import tune
from corral.cli.commands.training.worker import worker
from corral.cli.display.logs import show_logs
from corral.cli.help_layout import examples
from trainer_service import __version__
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.logs import printable

_SECTIONS = (
    cloup.Section("Train", [train, init, check, tune]),
    cloup.Section("Follow a run", [ui, watch, stats, diagnose, compare]),
    cloup.Section("Test and ship a model", [evaluate, export, inspect, exploit, distill, push]),
    cloup.Section("Control a live run", [stop, pause, resume, checkpoint, set_parameter, unset]),
    cloup.Section("Train on several machines", [submit, learner, worker, workers, pull]),
    cloup.Section("Other commands", [play, completion]),
)


class _CommandGroup(cloup.Group):
    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        starts_with_config = bool(args) and args[0].endswith((".yaml", ".yml"))
        if starts_with_config and not ctx.resilient_parsing:  # Completion must not fail.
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


@cloup.group(
    cls=_CommandGroup,
    sections=_SECTIONS,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples(
        "corral train --env builtin:ball --run-id first",
        "corral evaluate results/first --env builtin:ball",
    ),
)
@click.version_option(__version__, prog_name="corral")
def cli() -> None:
    """Train the agents of Unity ML-Agents games.

    For a command's flags and examples, run: corral COMMAND --help
    """
    show_logs()
