"""Checks, made before a run starts, for errors such as unreadable demonstration files."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from trainer_service.config.behavior import BehaviorSettings, SettingPath
from trainer_service.config.loading import Configuration
from trainer_service.config.named_plugins import find_local_plugins
from trainer_service.config.plausibility import find_implausible_settings
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.demos.loading import read_recordings
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


def find_preflight_errors(configuration: Configuration) -> list[list[str]]:
    """Return each behaviour's error messages, which name the line of the configuration."""
    sections = _behavior_sections(configuration).items()
    return [
        [*_demo_errors(configuration, keys, each), *_opponent_errors(configuration, keys, each)]
        for keys, each in sections
    ]


def warn_of_implausible_settings(configuration: Configuration) -> None:
    messages = []
    for section, behavior in _behavior_sections(configuration).items():
        for keys, problem in find_implausible_settings(behavior):
            messages.append(f"{configuration.origin(*section, *keys)}: {problem}")
    for message in dict.fromkeys(messages):  # Behaviours may inherit the same mistake.
        log.warning("%s", message)


def load_local_plugins(settings: RunSettings) -> None:
    """Import each `module:Class` that the settings name, or raise `CorralError`."""
    for name, kind in find_local_plugins(settings.model_dump()).items():
        kind.load(name)


def check_preflight(configuration: Configuration) -> None:
    """Raise `CorralError` if every behaviour has an error, and otherwise only warn.

    One file often serves many scenes, so a behaviour that has an error may never appear.
    """
    load_local_plugins(configuration.settings)
    if not configuration.settings.checkpoint_settings.inference:
        warn_of_implausible_settings(configuration)
    sections = configuration.settings.behavior_sections
    if sections and all(each.frozen_model for each in sections):
        raise CorralError("Every behavior has a frozen_model, so none would learn.")
    by_behavior = find_preflight_errors(configuration)
    messages = dict.fromkeys(message for errors in by_behavior for message in errors)
    if by_behavior and all(by_behavior):
        raise CorralError("\n".join(messages))
    for message in messages:
        log.warning("%s The run will stop if that behavior appears.", message)


def check_can_start(settings: RunSettings) -> None:
    """Raise `CorralError` if the run's folder is taken, or holds what the run is to start from."""
    checkpoints = settings.checkpoint_settings
    folder = RunFolder(checkpoints.results_dir, checkpoints.run_id)
    folder.check_options(checkpoints)
    check_sources(settings, folder)


def check_sources(settings: RunSettings, folder: RunFolder) -> None:
    """Raise `CorralError` if what a new run starts from is missing, or the run would replace it."""
    if settings.checkpoint_settings.resume:
        return
    initial_run = settings.checkpoint_settings.initial_run
    if initial_run and not initial_run.exists():
        raise CorralError(f"There is no run to initialize from in {initial_run}.")
    sources = [initial_run]
    for behavior in settings.behavior_sections:
        sources.append(behavior.init_path)
        sources += chain(*behavior.opponent_paths.values())
        if behavior.behavioral_cloning:
            sources.append(behavior.behavioral_cloning.teacher)
    for source in sources:
        if source and source.resolve().is_relative_to(folder.path.resolve()):
            raise CorralError(
                f"The run would start from {source}, which is part of this very run. "
                "Choose another --run-id."
            )


def make_export_folder(folder: Path) -> None:
    """Make the folder of `--export-to`, or raise `CorralError`."""
    try:
        # Not its parents: run from the wrong folder, corral would export where Unity never looks.
        folder.mkdir(exist_ok=True)
    except FileNotFoundError:
        raise CorralError(f"--export-to: there is no folder {folder.parent}.") from None
    except OSError as error:
        raise CorralError(f"--export-to: cannot make {folder}: {error.strerror}.") from None


def _behavior_sections(configuration: Configuration) -> dict[SettingPath, BehaviorSettings]:
    """If the configuration lists no behaviours, `default_settings` stands for them."""
    settings = configuration.settings
    if settings.behaviors or settings.default_settings is None:
        return {("behaviors", name): behavior for name, behavior in settings.behaviors.items()}
    return {("default_settings",): settings.default_settings}


def _demo_errors(
    config: Configuration, section: SettingPath, behavior: BehaviorSettings
) -> Iterator[str]:
    for keys, path in behavior.demo_paths.items():
        try:
            read_recordings(path)
        except CorralError as error:
            yield f"{config.origin(*section, *keys)}: {error}"


def _opponent_errors(
    config: Configuration, section: SettingPath, behavior: BehaviorSettings
) -> Iterator[str]:
    options = config.settings.checkpoint_settings
    if RunFolder(options.results_dir, options.run_id).has_trained and not options.force:
        return  # A resumed run has copies of its own.
    for keys, paths in behavior.opponent_paths.items():
        for path in paths:
            if not path.exists():
                yield f"{config.origin(*section, *keys)}: There is no run or model at {path}."
