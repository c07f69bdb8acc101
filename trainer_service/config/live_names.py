"""What a name given to `corral set` refers to, and when such a change is likely a mistake."""

import re
from collections.abc import Collection, Iterable

from trainer_service.config.algorithms import HYPERPARAMETERS
from trainer_service.config.base import nearest_name
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.config.run import RunSettings
from trainer_service.core.stats.run_stats import RunStats

AS_PARAMETER = "environment_parameters."
# Not keys such as `width`, `strength` or `steps`, which a scene may well call its own parameters.
_SETTINGS = {
    *RunSettings.model_fields,
    *BehaviorSettings.model_fields,
    *(key for section in HYPERPARAMETERS.values() for key in section.model_fields),
    "gamma",
    "hidden_units",
    "num_layers",
    "normalize",
    "time_scale",
    "num_envs",
}


def trim(name: str, parameters: Collection[str]) -> str:
    """Drop the spaces around a name, unless one of the run's parameters has them."""
    return name if name in parameters else name.strip()


def is_setting(name: str, parameters: Collection[str]) -> bool:
    """Tell a setting from an environment parameter. One of the run's parameters wins."""
    if name in parameters or name.startswith(AS_PARAMETER):
        return False
    parts = name.split(".")
    return parts[0] in _SETTINGS or parts[-1] in _SETTINGS


def named_behaviors(name: str, key: str, behaviors: Iterable[str]) -> list[str]:
    """List the behaviours whose live setting `key` the name refers to."""
    path = LIVE_SETTINGS[key]
    if name in (key, path, f"default_settings.{path}"):
        return list(behaviors)
    return [each for each in behaviors if name == f"behaviors.{each}.{path}"]


def parameters_of(stats: RunStats) -> list[str]:
    """List a run's environment parameters: those configured, and those set by hand."""
    by_hand = (name for name in stats.parameters if not name.startswith("behaviors."))
    return list(dict.fromkeys((*stats.lessons, *stats.steered, *by_hand)))


def doubt_max_steps(name: str, value: float, stats: RunStats) -> str:
    """Say whose training this change would end at once. Empty if it would end none."""
    if not is_setting(name, parameters_of(stats)):
        return ""
    sentences = []
    for behavior in named_behaviors(name, "max_steps", stats.behaviors):
        progress = stats.behaviors[behavior]
        if progress.training and value <= progress.step:
            sentences.append(
                f"{behavior} is already at step {progress.step:,}, so its training would end now."
            )
    return " ".join(sentences)


def doubt_parameter(name: str, listed: Collection[str], set_before: Collection[str]) -> str:
    """Say why setting this environment parameter may change nothing. Empty if there is no doubt."""
    bare = name.removeprefix(AS_PARAMETER)
    if bare in listed:
        return ""
    is_explicit = name != bare
    hint = suggest_name(bare, listed if is_explicit else [*listed, *LIVE_SETTINGS])
    if not hint and (is_explicit or bare in set_before):
        return ""
    return (
        f"The configuration does not list {bare!r}, so it changes nothing unless the scene reads "
        f"a parameter of that name.{hint}"
    )


def suggest_name(name: str, known: Collection[str]) -> str:
    """Suggest the known name that `name` misspells or abbreviates. Empty if there is none."""
    short = name.lower()
    abbreviated = (
        each
        for each in known
        if len(short) > 1 and (each.lower().startswith(short) or _initials(each) == short)
    )
    meant = nearest_name(name, known, cutoff=0.75) or next(abbreviated, None)
    return f" Did you mean {meant!r}?" if meant else ""


def _initials(name: str) -> str:
    return "".join(word[0] for word in re.findall("[a-z0-9]+", name.lower()))
