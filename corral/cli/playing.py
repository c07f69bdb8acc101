"""Running players from a command that has no learner."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from corral.cli.display.terminal import show_notice
from corral.runtime.signals import StopRequest, catch_signals
from trainer_service.config.run import RunSettings
from trainer_service.core.protocol import Lesson
from trainer_service.learner.curriculum import Curriculum
from trainer_service.storage.metadata import CurriculumState
from trainer_service.transport.tokens import without_token
from workers.envs.player import Player
from workers.envs.registry import kind_of
from workers.evaluation.playing import step_players
from workers.plan import PlayerPlan


def play_until(
    is_done: Callable[[], bool],
    step: Callable[[Player, Lesson], None],
    settings: RunSettings,
    environ: Mapping[str, str],
) -> StopRequest:
    """Play the settings' first lesson until done, until a signal, or until the Editor stops."""
    parameters, env = settings.environment_parameters, settings.env_settings
    lesson = Curriculum(parameters, env.seed, CurriculumState()).current
    with tempfile.TemporaryDirectory(prefix="corral-logs-") as log_folder, catch_signals() as stop:
        plan = PlayerPlan.of(settings, Path(log_folder), Path.cwd(), without_token(environ))
        kind_of(env.env_path).check(plan)
        with closing(step_players(plan, settings.engine, lesson, show_notice, step)) as rounds:
            any(stop.received or is_done() for _ in rounds)
    return stop
