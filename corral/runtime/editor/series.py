"""The runs of one `--stay-open` command: `NAME`, `NAME-2` and so on."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from trainer_service.core.errors import CorralError
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.specs import BehaviorSpec
from trainer_service.diagnostics.observation_profile import ObservationProfile, describe_changes
from trainer_service.runs.stored_run import StoredRun

Scene = Mapping[str, tuple[BehaviorSpec, ObservationProfile]]
"""By behaviour: its sensors and actions, and what was observed at the start of a Play."""


@dataclass(frozen=True)
class Series:
    """Finds the runs of a series in the results folder. The user may have deleted any of them.

    Attributes:
        name: The run id of the first run.
    """

    results_dir: Path
    name: str

    def newest(self) -> str | None:
        """Return the id of the run that was saved last, if any has been."""
        return next(iter(self._runs()), None)

    def next_id(self) -> str:
        return f"{self.name}-{max(self._numbers(), default=1) + 1}"

    def find_run_of(self, scene: Scene, excluded: Collection[str]) -> str | None:
        """Return the newest run that was trained on this very scene, if there is one."""
        for run_id, run in self._runs().items():
            with suppress(CorralError):
                if run_id not in excluded and _is_trained_on(run, scene):
                    return run_id
        return None

    def find_closest_run(self, scene: Scene) -> str | None:
        """Return the newest of the runs that know the most of the scene's sensors and actions."""
        runs = self._runs()
        runs = {run_id: run for run_id, run in runs.items() if not _is_likely_mistake(run, runs)}
        return max(runs, key=lambda run_id: _count_known(runs[run_id], scene), default=None)

    def _numbers(self) -> list[int]:
        first = StoredRun.named(self.results_dir, self.name).path
        matches = (self._match(path.name) for path in first.parent.glob("*-*"))
        return [int(match[1]) for match in matches if match and match[1]]

    def _match(self, folder_name: str) -> re.Match[str] | None:
        """Match the folder name of a run of this series. The group is the run's number."""
        first_name = re.escape(PurePath(self.name).name)
        return re.fullmatch(rf"{first_name}(?:-([1-9]\d*))?", folder_name)

    def _runs(self) -> dict[str, StoredRun]:
        """Map the ids of the runs that have been saved to the runs, newest first."""
        runs = {self.name: StoredRun.named(self.results_dir, self.name)}
        for number in self._numbers():
            run_id = f"{self.name}-{number}"
            run = StoredRun.named(self.results_dir, run_id)
            # The user may have given such a name to an unrelated run.
            if self._match(PurePath(run.initialized_from() or "").name):
                runs[run_id] = run
        times = {}
        for run_id, run in runs.items():
            if saved_at := run.saved_at():
                times[run_id] = saved_at
        newest_first = sorted(times, key=lambda run_id: times[run_id], reverse=True)
        return {run_id: runs[run_id] for run_id in newest_first}


def _is_trained_on(run: StoredRun, scene: Scene) -> bool:
    """Whether the run has some of the scene's behaviours, and none of them has changed."""
    has_behavior = False
    for name, (spec, play) in scene.items():
        checkpoint = run.newest_checkpoint(name)
        if checkpoint is None:
            continue
        has_behavior = True
        stored = checkpoint.metadata.spec
        if any(spec.differences(stored)):
            return False
        spec.check_sensor_order(stored.sensor_names, run.path)
        learned = ObservationProfile.from_arrays(stored, checkpoint.evidence)
        if not learned.steps:
            learned = ObservationProfile.from_normalizer(stored, checkpoint.tensors)
        if any(describe_changes(spec, learned, play)):
            return False
    return has_behavior


def _is_likely_mistake(run: StoredRun, series: Mapping[str, StoredRun]) -> bool:
    """Whether a run was begun only for changed observations, and is shorter than its source."""
    source = series.get(run.initialized_from() or "")
    if source is None:
        return False
    for name in run.behaviors:
        own = run.newest_metadata(name)
        old = source.newest_metadata(name)
        if own is None or old is None or own.spec != old.spec or own.step >= old.step:
            return False
    return True


def _count_known(run: StoredRun, scene: Scene) -> int:
    """Count the scene's observed values, actions and choices that a run has learned to use."""
    count = 0
    for name, (spec, _) in scene.items():
        metadata = run.newest_metadata(name)
        if metadata is None:
            continue
        old = metadata.spec
        for index, match in SceneChange(old, spec, {}).sensors.items():
            count += min(spec.observations[index].size, old.observations[match.old_index].size)
        count += min(spec.actions.continuous_size, old.actions.continuous_size)
        count += sum(map(min, spec.actions.branch_sizes, old.actions.branch_sizes))
    return count
