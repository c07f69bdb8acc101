"""`corral tune`: search for the settings with which a scene learns best."""

import logging
import os
import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from filelock import FileLock, Timeout

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.tables import format_table
from corral.extras import require_extra
from corral.runtime.sizing import usable_cores
from corral.tuning.planning import TrialPlanner
from corral.tuning.ranges import Range
from corral.tuning.study import Study, Trial
from trainer_service.config.parsing.merging import list_changes
from trainer_service.core.errors import CorralError
from trainer_service.core.output.commands import command_line
from trainer_service.core.output.files import write_atomically
from trainer_service.core.output.logs import printable
from workers.pool import quiet_ray

log = logging.getLogger(__name__)


@click.command(
    cls=mlagents_flags.Command,
    params=[run_flags.CONFIG, *run_flags.flags_of("tune")],
    short_help="Search for better settings.",
    help="Train CONFIG again and again with other values, stop the trials that lag behind, and "
    "write the best configuration to best.yaml in the search's folder.",
)
@click.option(
    "--search",
    "ranges",
    multiple=True,
    metavar="KEY=RANGE",
    help="A setting and its values: learning_rate=1e-5..1e-2, or hidden_units=64,128,256.",
)
@click.option("--trials", type=click.IntRange(min=1), default=16, show_default=True, metavar="N")
@click.option(
    "--parallel",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Trials at once.  [default: as many as the cores allow]",
)
@click.option(
    "--run-id",
    "name",
    default="tune",
    show_default=True,
    metavar="NAME",
    help="The search's folder.",
)
@click.option("--resume", "resumes", is_flag=True, help="Continue the search.")
@click.option(
    "--ray-address", "address", metavar="ADDRESS", help="Run the trials on this Ray cluster."
)
@click.pass_context
def tune(
    context: click.Context,
    /,
    ranges: Sequence[str],
    trials: int,
    parallel: int | None,
    name: str,
    resumes: bool,
    address: str | None,
    **values: Any,
) -> None:
    require_extra("tune", "optuna", "pandas", "pyarrow")
    planner = TrialPlanner.of(run_flags.read_request(**values), name, is_local=address is None)
    record = planner.folder / "trials.json"
    study = _open_study(record, list(map(Range.parse, ranges)), planner, resumes=resumes)
    planner = planner.with_seed(study.seed)
    planner.check(study.ranges)
    cpus = len(planner.settings.env_settings.player_numbers)  # as a cluster reserves for players

    def on_change(trial: Trial) -> None:
        study.write(record)
        if trial.state == "unfinished":
            log.info("%s begins, with %s.", trial.name, _describe_values(trial))
        elif planner.has_self_play:
            log.info("%s: %s.", trial.name, _describe_state(trial))
        elif trial.progress:
            log.info("%s: %s, with %.4g.", trial.name, _describe_state(trial), trial.progress.score)

    with ExitStack() as stack:
        _claim(stack, planner.folder)
        ray_folder = None
        if address is None:
            ray_folder = quiet_ray.make_folder()
            parallel = parallel or max(1, usable_cores() // (cpus + 1))
            stack.callback(shutil.rmtree, ray_folder, ignore_errors=True)
            # Given no token, Ray would print a line about making one.
            os.environ |= quiet_ray.environment(ray_folder) | {
                "RAY_AUTH_TOKEN": secrets.token_hex(32)
            }
        from corral.tuning.search import Search, run_search  # Ray reads its variables now.

        stack.callback(study.write, record)
        search = Search(
            trials=trials,
            request_for=planner.request_for,
            parallel=parallel,
            cpus_per_trial=cpus,
            ray_address=address,
            ray_folder=ray_folder,
            environ=context.obj,
            on_change=on_change,
        )
        stop = run_search(study, search)
        if planner.has_self_play and stop.received is None:
            from corral.tuning.finals import play_finals  # This imports ONNX Runtime.

            play_finals(study, planner, context.obj)
    _report(study, planner)
    context.exit(stop.exit_code)


def _open_study(
    record: Path, ranges: list[Range], planner: TrialPlanner, *, resumes: bool
) -> Study:
    if resumes:
        # The stored ranges alone will not do, since a range can name a plugin to import.
        if (study := Study.read(record)).ranges != ranges:
            flags = command_line(word for each in study.ranges for word in ("--search", each))
            raise CorralError(f"That search had {flags}. Give the same, or use a new --run-id.")
        settings = planner.shared_settings()
        if changes := "; ".join(list_changes(study.settings or settings, settings)):
            raise CorralError(
                f"The settings have changed since that search began: {changes}. Its trials would "
                "not compare with new ones. Restore them, or use a new --run-id."
            )
        study.settings = settings
        return study
    if not ranges or len({each.key for each in ranges}) < len(ranges):
        raise CorralError("Name each setting to try once, as in --search learning_rate=1e-5..1e-2.")
    if any(not path.name.startswith(".") for path in record.parent.glob("*")):
        raise CorralError(f"{record.parent} exists already. Use --resume, or another --run-id.")
    return Study(ranges=ranges, seed=planner.seed, settings=planner.shared_settings())


def _claim(stack: ExitStack, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise CorralError(f"The search in {folder} is still running.") from None


def _report(study: Study, planner: TrialPlanner) -> None:
    ranking = study.ranking()
    keys = [each.key for each in study.ranges]
    rows = [
        (
            each.name,
            _describe_state(each),
            _describe_score(each, planner),
            *(each.values[key] for key in keys),
        )
        for each in ranking
    ]
    click.echo(printable("\n".join(format_table(("Trial", "state", "score", *keys), rows))))
    if any(each.state == "unfinished" for each in ranking):
        log.info("To go on, give the same command with --resume.")
    finished = [each for each in ranking if each.state == "finished"]
    if planner.has_self_play and len(finished) > 1 and not all(each.share for each in finished):
        return  # They have yet to play each other.
    if finished:
        write_atomically(
            best := planner.folder / "best.yaml", planner.to_yaml(ranking[0].values).encode()
        )
        log.info("Wrote %s, with the settings of %s.", best, planner.folder / ranking[0].name)
    elif all(each.state != "unfinished" for each in ranking):
        raise CorralError("No trial has finished.")


def _describe_score(trial: Trial, planner: TrialPlanner) -> str | float:
    if trial.share:
        return f"{trial.share.mean:.1%} of the points in {trial.share.samples:,} games"
    return trial.progress.score if trial.progress and not planner.has_self_play else "-"


def _describe_state(trial: Trial) -> str:
    if trial.state == "stopped early" and trial.progress:
        return f"stopped at {trial.progress.percent}%"
    return trial.state


def _describe_values(trial: Trial) -> str:
    return ", ".join(
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in trial.values.items()
    )
