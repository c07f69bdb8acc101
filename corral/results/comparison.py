"""The settings and results of stored runs, side by side."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import compress
from typing import Any, NamedTuple, Self

from trainer_service.core.stats.run_stats import RunStats
from trainer_service.runs.stored_run import StoredRun

Rows = dict[str, list[str]]
"""By label, a value for each run. A run that has none has a dash."""

_NOT_OF_TRAINING = ("run_id", "results_dir", "resume", "force", "auto_flag")


class ComparedRun(NamedTuple):
    """A run's folder, and its statistics if it has any."""

    folder: StoredRun
    stats: RunStats | None

    @classmethod
    def stored(cls, folder: StoredRun) -> Self:
        stats = folder.status().stats
        if stats and folder.live_address():
            stats = replace(stats, state="live; as last saved")
        return cls(folder, stats)


def differing_settings(runs: Sequence[ComparedRun]) -> Rows:
    """List the settings that are not the same in all runs, by dotted key."""
    is_known = [not run.folder.check_settings().damage for run in runs]
    settings = [
        dict(_flatten(_read_settings(run.folder) | _set_by_hand(run)))
        for run in compress(runs, is_known)
    ]
    rows = {key: values for key, values in _side_by_side(settings).items() if len(set(values)) > 1}
    for values in rows.values():
        for index in (index for index, known in enumerate(is_known) if not known):
            values.insert(index, "unknown")
    if not all(is_known):
        rows["configuration.yaml"] = ["intact" if known else "damaged" for known in is_known]
    return rows


def results_side_by_side(runs: Sequence[ComparedRun]) -> Rows:
    return _side_by_side([dict(_read_results(*run)) for run in runs])


def _side_by_side(runs: Sequence[Mapping[str, str]]) -> Rows:
    labels = dict.fromkeys(label for run in runs for label in run)
    return {label: [run.get(label, "-") for run in runs] for label in labels}


def _read_settings(folder: StoredRun) -> dict[str, Any]:
    """Take a behaviour's settings from its checkpoint, which has the choices of `--auto`."""
    settings = folder.settings()
    data = settings.model_dump(mode="json", exclude={"checkpoint_settings": set(_NOT_OF_TRAINING)})
    defaults = data.pop("default_settings")
    listed = data.pop("behaviors")
    behaviors = {name: listed.get(name, defaults) for name in folder.behaviors} or listed
    for name in folder.behaviors:
        if newest := folder.newest_metadata(name):
            behaviors[name] = newest.settings
    for name, parameter in settings.environment_parameters.items():
        values = (lesson.value.describe() for lesson in parameter.curriculum)
        lessons = dict(enumerate(data["environment_parameters"][name]["curriculum"]))
        for lesson, value in zip(lessons.values(), values, strict=True):
            lesson["value"] = value
        is_constant = len(lessons) == 1
        data["environment_parameters"][name] = (
            lessons[0]["value"] if is_constant else {"curriculum": lessons}
        )
    if len(seeds := folder.seeds()) > 1:
        data["env_settings"]["seed"] = ", then ".join(map(str, seeds))
    return {"behaviors": behaviors} | data


def _set_by_hand(run: ComparedRun) -> dict[str, float]:
    parameters = run.stats.parameters if run.stats else {}
    return {f"{name} (set by hand)": value for name, value in parameters.items()}


def _flatten(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield (
                f"{prefix}{key}",
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            )


def _read_results(folder: StoredRun, stats: RunStats | None) -> Iterator[tuple[str, str]]:
    if stats is None:
        yield from _read_mlagents_results(folder)
        return
    yield "state", stats.state
    yield "time", str(timedelta(seconds=round(stats.elapsed_s)))
    for name, behavior in stats.behaviors.items():
        yield f"{name}: steps", f"{behavior.step:,}"
        best = folder.best_metadata(name)
        noun = "episode" if behavior.elo is None else "game"
        scores = {"score": behavior.score, "best score": best.score if best else None}
        yield from ((f"{name}: {k}", each.describe(noun)) for k, each in scores.items() if each)
        figures = {
            "mean reward": behavior.mean_reward,
            "mean group reward": behavior.mean_group_reward,
            "ELO": behavior.elo,
            "episode length": behavior.episode_length,
        }
        yield from ((f"{name}: {k}", f"{v:.4g}") for k, v in figures.items() if v is not None)
        if codes := [each.code for each in behavior.findings if each.severity == "warning"]:
            yield f"{name}: warnings", ", ".join(codes)
    yield from ((f"lesson of {name}", each.name) for name, each in stats.current_lessons.items())


def _read_mlagents_results(folder: StoredRun) -> Iterator[tuple[str, str]]:
    yield "state", folder.status().state
    for name, (step, reward) in folder.mlagents_results().items():
        yield f"{name}: steps", f"{step:,}"
        if reward is not None:
            yield f"{name}: mean reward", f"{reward:.4g}"
