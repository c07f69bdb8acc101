"""What `corral set` and `corral unset` do with a name: a scene's parameter, or a setting."""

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


class Answer(NamedTuple):
    """What has changed, and why that may not be what the user meant."""

    outcome: str
    warning: str = ""


def set_value(
    name: str, value: float | None, curriculum: Curriculum, trainers: Mapping[str, Trainer]
) -> Answer:
    """Change a live run.

    Args:
        name: As the user gave it. A parameter that the configuration lists comes before a setting.
        value: None goes back to the configuration.
        curriculum: The run's.
        trainers: By behaviour.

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
    chosen = _choose_trainers(name, key, trainers)
    for trainer in chosen.values():  # All or none.
        trainer.check_override(key, value)
    for trainer in chosen.values():
        trainer.override(key, value)
    what = "is as configured again" if value is None else f"is set to {value:g}"
    return Answer(f"{key} of {', '.join(chosen)} {what}.")


def _choose_trainers(name: str, key: str, trainers: Mapping[str, Trainer]) -> dict[str, Trainer]:
    path = LIVE_SETTINGS[key]
    if not trainers:
        raise CorralError("No agent has connected yet, so there is no trainer to change.")
    if name in (key, path, f"default_settings.{path}"):
        takers = {n: t for n, t in trainers.items() if t.intake.is_training and t.has_setting(key)}
        return takers or dict(trainers)  # Then one of them will say why it cannot.
    by_path = {f"behaviors.{behavior}.{path}": behavior for behavior in trainers}
    if name not in by_path:
        meant = nearest_name(name, by_path) or next(iter(by_path))
        raise CorralError(f"This run has no setting {name}. Did you mean {meant}?")
    return {by_path[name]: trainers[by_path[name]]}


def _set_parameter(name: str, value: float | None, curriculum: Curriculum) -> Answer:
    is_listed = name in curriculum.lessons
    known = [*curriculum.lessons] if value is not None else [*curriculum.overrides]
    nearest = None if name in known else nearest_name(name, [*known, *LIVE_SETTINGS], cutoff=0.75)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    if value is not None:
        curriculum.set_parameter(name, value)
        warning = f"The configuration does not list {name!r}.{hint} corral unset undoes it."
        return Answer(f"{name} is set to {value:g}.", warning if nearest else "")
    if name not in curriculum.overrides:
        raise CorralError(f"{name!r} has not been set.{hint}")
    curriculum.unset_parameter(name)
    if is_listed:
        return Answer(f"{name} follows the configuration again.")
    return Answer(f"{name} is unset. Unity cannot forget it, so running players keep its value.")
