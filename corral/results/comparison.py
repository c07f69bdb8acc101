"""The settings and results of stored runs, side by side."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import compress
from typing import Any, NamedTuple, Self

from trainer_service.core.scoring.score import Score
from trainer_service.core.stats.run_stats import BehaviorStats, RunStats
from trainer_service.runs.stored_run import StoredRun
from trainer_service.stats.progress import describe_scene_stats

Rows = dict[str, list[str]]
"""Each row's label, and its value for each run. A dash stands for a missing value."""

# These say where and how a run was started, and do not affect its training.
_IGNORED_CHECKPOINT_SETTINGS = {"run_id", "results_dir", "resume", "force", "auto_flag"}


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
    are_intact = [not run.folder.check_settings().damage for run in runs]
    settings = [
        dict(_flatten(_read_settings(run.folder) | _set_by_hand(run)))
        for run in compress(runs, are_intact)
    ]
    rows = {}
    for key, values in _side_by_side(settings).items():
        if len(set(values)) > 1:
            known = iter(values)
            rows[key] = [next(known) if is_intact else "unknown" for is_intact in are_intact]
    if not all(are_intact):
        rows["configuration.yaml"] = ["intact" if each else "damaged" for each in are_intact]
    return rows


def results_side_by_side(runs: Sequence[ComparedRun]) -> Rows:
    return _side_by_side([dict(_read_results(run.folder, run.stats)) for run in runs])


def _side_by_side(runs: Sequence[Mapping[str, str]]) -> Rows:
    labels = dict.fromkeys(label for run in runs for label in run)
    return {label: [run.get(label, "-") for run in runs] for label in labels}


def _read_settings(folder: StoredRun) -> dict[str, Any]:
    """Read a run's settings. A behaviour's come from its checkpoint, with `--auto`'s choices."""
    settings = folder.settings()
    data = settings.model_dump(
        mode="json", exclude={"checkpoint_settings": _IGNORED_CHECKPOINT_SETTINGS}
    )
    defaults = data.pop("default_settings")
    listed = data.pop("behaviors")
    behaviors = {}
    for name in folder.behaviors:
        newest = folder.newest_metadata(name)
        behaviors[name] = newest.settings if newest else listed.get(name, defaults)

    parameters = data["environment_parameters"]
    for name, parameter in settings.environment_parameters.items():
        lessons = parameters[name]["curriculum"]
        for dumped, lesson in zip(lessons, parameter.curriculum, strict=True):
            dumped["value"] = lesson.value.describe()
        if len(lessons) == 1:
            parameters[name] = lessons[0]["value"]
        else:
            parameters[name] = {"curriculum": dict(enumerate(lessons))}

    seeds = folder.seeds()
    if len(seeds) > 1:
        data["env_settings"]["seed"] = ", then ".join(map(str, seeds))
    return {"behaviors": behaviors or listed} | data


def _set_by_hand(run: ComparedRun) -> dict[str, float]:
    parameters = run.stats.parameters if run.stats else {}
    return {f"{name} (set by hand)": value for name, value in parameters.items()}


def _flatten(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}", value
        elif value is not None:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)


def _read_results(folder: StoredRun, stats: RunStats | None) -> Iterator[tuple[str, str]]:
    if stats is None:
        yield from _read_mlagents_results(folder)
        return
    yield "state", stats.state
    yield "time", str(timedelta(seconds=round(stats.elapsed_s)))
    for name, behavior in stats.behaviors.items():
        best = folder.best_metadata(name)
        for label, value in _describe_behavior(behavior, best.score if best else None):
            yield f"{name}: {label}", value
    for name, lesson in stats.current_lessons.items():
        yield f"lesson of {name}", lesson.name


def _describe_behavior(
    behavior: BehaviorStats, best_score: Score | None
) -> Iterator[tuple[str, str]]:
    yield "steps", f"{behavior.step:,}"
    noun = "episode" if behavior.elo is None else "game"
    if behavior.score:
        yield "score", behavior.score.describe(noun)
    if best_score:
        yield "best score", best_score.describe(noun)
    figures = {
        "mean reward": behavior.mean_reward,
        "mean group reward": behavior.mean_group_reward,
        "ELO": behavior.elo,
        "episode length": behavior.episode_length,
    }
    for label, figure in figures.items():
        if figure is not None:
            yield label, f"{figure:.4g}"
    yield from describe_scene_stats(behavior).items()
    codes = [finding.code for finding in behavior.findings if finding.severity == "warning"]
    if codes:
        yield "warnings", ", ".join(codes)


def _read_mlagents_results(folder: StoredRun) -> Iterator[tuple[str, str]]:
    yield "state", folder.status().state
    for name, (step, reward) in folder.mlagents_results().items():
        yield f"{name}: steps", f"{step:,}"
        if reward is not None:
            yield f"{name}: mean reward", f"{reward:.4g}"
