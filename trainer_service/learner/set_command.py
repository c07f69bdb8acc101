"""`corral set` and `corral unset`: telling an environment parameter from a live setting."""

from collections.abc import Mapping
from typing import NamedTuple

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import nearest_name
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.trainer import Trainer

_AS_PARAMETER = "environment_parameters."
# Not keys such as `width`, `strength` or `steps`, which a scene may well call its own parameters.
_SETTINGS = {
    *RunSettings.model_fields,
    *BehaviorSettings.model_fields,
    *(key for section in HYPERPARAMETERS.values() for key in section.model_fields),
    *("gamma", "hidden_units", "num_layers", "normalize", "time_scale", "num_envs"),
}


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
    is_parameter = name in curriculum.lessons or name in curriculum.overrides
    parts = name.split(".")
    if (
        is_parameter
        or name.startswith(_AS_PARAMETER)
        or _SETTINGS.isdisjoint((parts[0], parts[-1]))
    ):
        return _set_parameter(name.removeprefix(_AS_PARAMETER), value, curriculum)
    key = parts[-1]
    if key not in LIVE_SETTINGS:
        raise CorralError(
            f"{name} cannot change in a live run. Only {', '.join(LIVE_SETTINGS)} can. Edit the "
            f"configuration and resume. For a scene's parameter, write {_AS_PARAMETER}NAME."
        )
    targets = _choose_trainers(name, key, trainers)
    for behavior, trainer in targets.items():  # Check all first, so that all or none change.
        trainer.settings.check(key, value)
        if not trainer.queue.is_training:
            raise CorralError(
                f"{behavior} is not training. Change {key} in the configuration, and resume."
            )
    for trainer in targets.values():
        trainer.settings.set(key, value)
        trainer.apply_settings()
    outcome = "is as configured again" if value is None else f"is set to {value:g}"
    return SetResult(f"{key} of {', '.join(targets)} {outcome}.")


def _choose_trainers(name: str, key: str, trainers: Mapping[str, Trainer]) -> dict[str, Trainer]:
    path = LIVE_SETTINGS[key]
    if not trainers:
        raise CorralError("No agent has connected yet, so there is no trainer to change.")
    if name in (key, path, f"default_settings.{path}"):
        able = {n: t for n, t in trainers.items() if t.queue.is_training and t.settings.has(key)}
        return able or dict(trainers)  # If none is able, the check will explain why.
    by_path = {f"behaviors.{behavior}.{path}": behavior for behavior in trainers}
    if name not in by_path:
        meant = nearest_name(name, by_path) or next(iter(by_path))
        raise CorralError(f"This run has no setting {name}. Did you mean {meant}?")
    return {by_path[name]: trainers[by_path[name]]}


def _set_parameter(name: str, value: float | None, curriculum: Curriculum) -> SetResult:
    is_listed = name in curriculum.lessons
    known = [*curriculum.lessons] if value is not None else [*curriculum.overrides]
    nearest = None if name in known else nearest_name(name, [*known, *LIVE_SETTINGS], cutoff=0.75)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    if value is not None:
        curriculum.set_parameter(name, value)
        warning = f"The configuration does not list {name!r}.{hint} corral unset undoes it."
        return SetResult(f"{name} is set to {value:g}.", warning if nearest else "")
    if name not in curriculum.overrides:
        raise CorralError(f"{name!r} has not been set.{hint}")
    curriculum.unset_parameter(name)
    if is_listed:
        return SetResult(f"{name} follows the configuration again.")
    return SetResult(f"{name} is unset. Unity cannot forget it, so running players keep its value.")
