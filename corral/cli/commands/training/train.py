"""`corral train` and `corral learner`."""

import logging
from collections.abc import Mapping
from typing import Any

import click

from corral.cli import mlagents_flags, run_flags
from corral.cli.display.logs import printing_in_background, show_logs
from corral.cli.display.reports import describe_ledger
from corral.cli.display.terminal import Terminal
from corral.runtime.editor_loop import run_editor_loop
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from corral.runtime.run import run_training
from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.output.commands import command_line
from trainer_service.core.stats.run_stats import RunStats
from trainer_service.stats.progress import describe_score
from workers.scenes import catalog

log = logging.getLogger(__name__)

_WORKER_ONLY_FLAGS = mlagents_flags.PLAYER_FLAGS - {"--seed", "--num-areas"}


@click.command(
    cls=mlagents_flags.Command,
    params=[
        run_flags.CONFIG,
        *mlagents_flags.options(),
        *run_flags.COMMON,
        run_flags.STAY_OPEN,
        run_flags.EXPORT_TO,
        *run_flags.LEARNER,
        *run_flags.WORKERS,
        *run_flags.CLUSTER,
    ],
    short_help="Train an environment, as mlagents-learn does.",
    help="Train an environment with the settings in CONFIG, an ML-Agents YAML file. "
    "Flags override the file, and mean what they mean to mlagents-learn.",
)
@click.pass_context
def train(context: click.Context, /, **values: Any) -> None:
    # `corral.__main__` puts the user's original environment variables in `context.obj`.
    context.exit(train_in_terminal(run_flags.read_request(**values), context.obj).exit_code)


@click.command(
    cls=mlagents_flags.Command,
    params=[
        run_flags.CONFIG,
        *mlagents_flags.options(lambda name: name not in _WORKER_ONLY_FLAGS),
        *run_flags.COMMON,
        run_flags.EXPORT_TO,
        *run_flags.LEARNER,
    ],
    short_help="Run the learner alone, for workers to join.",
    help="Train with the settings in CONFIG on whatever `corral worker` sends. Workers may come "
    "and go. To let other machines in, give --listen 0.0.0.0:7600.",
)
@click.pass_context
def learner(context: click.Context, /, **values: Any) -> None:
    context.exit(train_in_terminal(run_flags.read_request(**values), environ=None).exit_code)


def train_in_terminal(request: RunRequest, environ: Mapping[str, str] | None) -> StopRequest:
    spec = resolve_run_spec(request, environ)
    settings = spec.settings
    show_logs(debug=request.debug or settings.debug)
    log.debug("Settings: %s", settings.model_dump_json(indent=2))
    with catch_signals() as stop, printing_in_background(stop) as output:
        terminal = Terminal(output, inference=settings.checkpoint_settings.inference)
        results = settings.checkpoint_settings.results_dir
        folder = [] if results == CheckpointSettings().results_dir else [results]
        log.info("To follow it in a browser: %s", command_line(["corral", "ui", *folder]))
        with terminal.progress():
            run = run_editor_loop if spec.stay_open else run_training
            stats = run(spec, stop, [terminal], terminal.show)
        _log_final_summary(settings, stats)
    return stop


def _log_final_summary(settings: RunSettings, stats: RunStats) -> None:
    env_path = settings.env_settings.env_path or ""
    for name, behavior in stats.behaviors.items():
        log.info("%s: %s.", name, describe_ledger(behavior.ledger))
        if behavior.score is None:
            if behavior.episodes and behavior.elo is None:
                log.info("%s has no score, since its longest episodes were all cut short.", name)
            continue
        score = behavior.score.mean
        summary = describe_score(behavior)
        if env_path.startswith(catalog.PREFIX) and not behavior.reached_target:
            target = catalog.find_scene(env_path).target
            verdict = "reaching" if score >= target else "short of"
            summary = f"{summary}, {verdict} the target of {target:g}"
        log.info("%s: %s.", name, summary)
    if stats.behaviors and (unseen := settings.behaviors.keys() - stats.behaviors.keys()):
        log.warning("No agent of these behaviors appeared: %s.", ", ".join(sorted(unseen)))
    options = settings.checkpoint_settings
    for name, behavior in stats.behaviors.items():
        if codes := [each.code for each in behavior.findings if each.severity == "warning"]:
            log.warning(
                "%s still has these warnings: %s. For their cures: corral diagnose %s",
                *(name, ", ".join(codes), command_line([options.results_dir / stats.run_id])),
            )
