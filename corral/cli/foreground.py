"""Training in the foreground, with progress and a final summary in the terminal."""

import logging
from collections.abc import Mapping

from corral.cli.display.logs import printing_in_background, show_logs
from corral.cli.display.reports import describe_ledger
from corral.cli.display.terminal import Terminal
from corral.runtime.launch import launch
from corral.runtime.request import RunRequest
from corral.runtime.resolution import resolve_run_spec
from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import CheckpointSettings, RunSettings
from trainer_service.core.output.commands import command_line
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.runs.stored_run import StoredRun
from trainer_service.stats.progress import describe_score, describe_win_rates
from workers.scenes import catalog

log = logging.getLogger(__name__)


def train_in_terminal(request: RunRequest, environ: Mapping[str, str] | None) -> StopRequest:
    """Train until the run ends, and return the signal that ended it, if any.

    Args:
        environ: The user's environment variables, for the players. None starts no workers.
    """
    spec = resolve_run_spec(request, environ)
    settings = spec.settings
    show_logs(debug="debug" in request.options or settings.debug)
    log.debug("Settings: %s", settings.model_dump_json(indent=2))
    with catch_signals() as stop, printing_in_background(stop) as output:
        terminal = Terminal(output, inference=settings.checkpoint_settings.inference)
        _log_browser_command(settings.checkpoint_settings)
        with terminal.progress():
            stats = launch(spec, stop, terminal.show, writers=[terminal])
        _log_final_summary(settings, stats)
    return stop


def _log_browser_command(checkpoints: CheckpointSettings) -> None:
    words = ["corral", "ui"]
    if checkpoints.results_dir != CheckpointSettings().results_dir:
        words.append(str(checkpoints.results_dir))
    log.info("To follow the run in a browser: %s", command_line(words))


def _log_final_summary(settings: RunSettings, stats: RunStats) -> None:
    run = StoredRun.named(settings.checkpoint_settings.results_dir, stats.run_id)
    models = {} if settings.checkpoint_settings.inference else run.models()
    if not stats.behaviors:
        log.info("No agent has connected, so nothing has been trained.")
    for name, behavior in stats.behaviors.items():
        log.info("%s: %s.", name, describe_ledger(behavior.ledger))
        _log_score(name, behavior, settings.env_settings.env_path or "")
        for opponent, rate in describe_win_rates(behavior).items():
            log.info("%s %s: %s.", name, opponent, rate)
        if name in models:
            log.info("The model of %s is %s", name, models[name])

    learners = {name for name in settings.behaviors if not settings.is_frozen(name)}
    unseen = learners - stats.behaviors.keys()
    if stats.behaviors and unseen:
        log.warning("No agent of these behaviors appeared: %s.", ", ".join(sorted(unseen)))

    for name, behavior in stats.behaviors.items():
        codes = [finding.code for finding in behavior.findings if finding.severity == "warning"]
        if codes:
            log.warning(
                "%s still has these warnings: %s. For their cures: corral diagnose %s",
                name,
                ", ".join(codes),
                command_line([run.path]),
            )


def _log_score(name: str, behavior: BehaviorStats, env_path: str) -> None:
    if behavior.score is None:
        if behavior.episodes and behavior.elo is None:
            log.info("%s has no score, since its longest episodes were all cut short.", name)
        return
    summary = describe_score(behavior)
    if env_path.startswith(catalog.PREFIX) and not behavior.reached_target:
        target = catalog.find_scene(env_path).target
        verdict = "reaching" if behavior.score.mean >= target else "short of"
        summary = f"{summary}, {verdict} the target of {target:g}"
    log.info("%s: %s.", name, summary)
