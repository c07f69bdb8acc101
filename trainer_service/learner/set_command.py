"""`corral set` and `corral unset`: changing an environment parameter or a live setting."""

from collections.abc import Mapping
from typing import NamedTuple

from trainer_service.config import live_names
from trainer_service.config.base import nearest_name
from trainer_service.config.live_names import AS_PARAMETER
from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.core.errors import CorralError
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.trainer import Trainer


class SetResult(NamedTuple):
    """Sentences for the user: what has changed, and why that may be a mistake."""

    outcome: str
    warning: str = ""


def set_value(
    name: str, value: float | None, curriculum: Curriculum, trainers: Mapping[str, Trainer]
) -> SetResult:
    """Change a live run. A parameter that the configuration lists wins over a setting.

    Args:
        value: None restores the configured value.

    Raises:
        CorralError: The setting cannot change in a live run, or the value does not suit it.
    """
    parameters = [*curriculum.lessons, *curriculum.weights, *curriculum.overrides]
    name = live_names.trim(name, parameters)
    if not live_names.is_setting(name, parameters):
        if value is None:
            return _unset_parameter(name.removeprefix(AS_PARAMETER), curriculum)
        return _set_parameter(name, value, curriculum)
    key = name.rpartition(".")[2]
    if key not in LIVE_SETTINGS:
        raise CorralError(
            f"{name} cannot change in a live run. Only {', '.join(LIVE_SETTINGS)} can. Edit the "
            f"configuration and resume. For a scene's parameter, write {AS_PARAMETER}NAME."
        )
    targets = _choose_trainers(name, key, trainers)
    for trainer in targets.values():  # Check every trainer first, so that all or none change.
        _check_can_change(trainer, key, value)
    outcome = "is as configured again" if value is None else f"is set to {value:g}"
    sentences = [f"{key} of {', '.join(targets)} {outcome}."]
    for behavior, trainer in targets.items():
        trainer.settings.set(key, value)
        trainer.update_end()
        if trainer.settings.current.max_steps <= trainer.queue.step:
            sentences.append(f"{behavior} is at step {trainer.queue.step:,}, so its training ends.")
    return SetResult(" ".join(sentences))


def _check_can_change(trainer: Trainer, key: str, value: float | None) -> None:
    behavior = trainer.spec.name
    trainer.settings.check(key, value)
    if not trainer.queue.is_training:
        raise CorralError(
            f"{behavior} is not training. Change {key} in the configuration, and resume."
        )
    configured = trainer.settings.configured
    is_past = configured.has_max_steps and configured.max_steps <= trainer.queue.step
    if key == "max_steps" and value is None and is_past:
        raise CorralError(
            f"{behavior} is past its configured max_steps of {configured.max_steps:,}, so undoing "
            "the change would end its training. Set another value, or stop the run."
        )


def _choose_trainers(name: str, key: str, trainers: Mapping[str, Trainer]) -> dict[str, Trainer]:
    if not trainers:
        raise CorralError("No agent has connected yet, so there is no trainer to change.")
    named = {each: trainers[each] for each in live_names.named_behaviors(name, key, trainers)}
    if not named:
        paths = [f"behaviors.{behavior}.{LIVE_SETTINGS[key]}" for behavior in trainers]
        meant = nearest_name(name, paths) or paths[0]
        raise CorralError(f"This run has no setting {name}. Did you mean {meant}?")
    able = {
        behavior: trainer
        for behavior, trainer in named.items()
        if trainer.queue.is_training and trainer.settings.has(key)
    }
    return able or named  # If no trainer is able, `_check_can_change` will explain why.


def _set_parameter(name: str, value: float, curriculum: Curriculum) -> SetResult:
    listed = [*curriculum.lessons, *curriculum.weights]
    doubt = live_names.doubt_parameter(name, listed, curriculum.overrides)
    name = name.removeprefix(AS_PARAMETER)
    curriculum.set_parameter(name, value)
    outcome = f"The environment parameter {name} is set to {value:g}."
    return SetResult(outcome, f"{doubt} corral unset undoes it." if doubt else "")


def _unset_parameter(name: str, curriculum: Curriculum) -> SetResult:
    if name not in curriculum.overrides:
        hint = live_names.suggest_name(name, [*curriculum.overrides, *LIVE_SETTINGS])
        raise CorralError(f"{name!r} has not been set.{hint}")
    curriculum.unset_parameter(name)
    if name in curriculum.lessons or name in curriculum.weights:
        return SetResult(f"{name} follows the configuration again.")
    return SetResult(f"{name} is unset. Unity cannot forget it, so running players keep its value.")
