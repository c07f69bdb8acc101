"""What a run starts from: nothing, its own checkpoints, an earlier one of them, or another run."""

import logging
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from trainer_service.config.overrides import LIVE_SETTINGS
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.output.files import move
from trainer_service.core.scene_change import ChangedEntries
from trainer_service.core.stats.run_stats import Summary
from trainer_service.diagnostics.observation_profile import ObservationProfile
from trainer_service.restore.initial_checkpoint import find_initial_checkpoint, read_initial_lessons
from trainer_service.restore.rewind import rewind, set_superseded_aside
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import CurriculumState, find_checkpoints
from trainer_service.runs.run_folder import RunFolder
from trainer_service.runs.stored_run import StoredRun

log = logging.getLogger(__name__)


class BehaviorStart(NamedTuple):
    """What one behaviour starts from: at most one checkpoint. A path is one of ML-Agents'."""

    resumed: Checkpoint | None = None
    resumed_mlagents: Path | None = None
    initial: Checkpoint | Path | None = None
    changed_at: ChangedEntries | None = None  # since `initial`

    @property
    def source(self) -> Checkpoint | Path | None:
        return self.resumed or self.resumed_mlagents or self.initial


@dataclass(frozen=True)
class RunStart:
    """The state that a run starts from.

    Attributes:
        checkpoints: The one that each behaviour resumes from, by name, in the order saved.
        mlagents_checkpoints: The same for the behaviours that ML-Agents has trained last.
        observed: For a new run, what each behaviour has observed in the Play that it is begun for.
    """

    settings: RunSettings
    run_uuid: str
    curriculum: CurriculumState
    checkpoints: dict[str, Checkpoint]
    mlagents_checkpoints: dict[str, Path]
    observed: Mapping[str, ObservationProfile] = field(default_factory=dict)

    @property
    def summaries(self) -> list[Summary]:
        """Of all behaviours, oldest first."""
        summaries = (summary for each in self.checkpoints.values() for summary in each.history)
        return sorted(summaries, key=lambda summary: summary.elapsed_s)

    @property
    def elapsed_s(self) -> float:
        return max((each.metadata.elapsed_s for each in self.checkpoints.values()), default=0.0)

    @property
    def learning_team(self) -> int | None:
        states = (each.metadata.self_play for each in reversed(self.checkpoints.values()))
        return next((state.learning_team for state in states if state), None)

    def for_behavior(self, name: str) -> BehaviorStart:
        """Find a behaviour's start, once the scene has shown that it exists.

        Raises:
            CorralError: `init_path` or `initialize_from` leads to no usable checkpoint.
        """
        if name in self.checkpoints or name in self.mlagents_checkpoints:
            return BehaviorStart(self.checkpoints.get(name), self.mlagents_checkpoints.get(name))
        options = self.settings.checkpoint_settings
        initial = find_initial_checkpoint(name, self.settings)
        if initial is None and (options.resume or options.inference):
            log.warning("%s has no checkpoint, so it starts untrained.", name)
        return BehaviorStart(initial=initial, changed_at=options.changed_entries)


def resolve_start(
    folder: RunFolder,
    settings: RunSettings,
    resume_from: int | Literal["best"] | None = None,
    given_keys: Collection[str] = (),
) -> RunStart:
    """Decide what a run starts from, and set aside the files of any training that it leaves.

    Args:
        folder: Already claimed.
        given_keys: The dotted keys that the user has just set. They end what `corral set` did.

    Raises:
        CorralError: A behaviour has checkpoints, and none can be used.
    """
    options = settings.checkpoint_settings
    if resume_from is not None:
        rewind(folder, resume_from)
    stored = StoredRun(folder.path)
    checkpoints = []
    mlagents_checkpoints = {}
    for name in stored.behaviors if options.resume else ():
        if name not in settings.behaviors and not settings.default_settings:
            continue
        if newest := stored.newest_checkpoint(name):
            if not options.inference:
                _rename_damaged_after(newest.path)
            checkpoints.append(_prepared(newest, name, given_keys))
        elif path := stored.mlagents_checkpoint(name):
            if not options.inference:
                set_superseded_aside(folder, name)
            mlagents_checkpoints[name] = path
    checkpoints.sort(key=lambda each: each.metadata.elapsed_s)

    curriculum = CurriculumState()
    if checkpoints:
        curriculum = checkpoints[-1].metadata.curriculum
    elif options.keep_lesson and options.initial_run:
        curriculum = read_initial_lessons(options.initial_run)
    elif options.resume:
        curriculum = stored.curriculum()
    overrides = {
        name: value
        for name, value in curriculum.overrides.items()
        if not _is_given(f"environment_parameters.{name}", given_keys)
    }
    run_uuid = checkpoints[-1].metadata.run_uuid if checkpoints else ""
    return RunStart(
        settings,
        run_uuid or str(uuid.uuid4()),
        replace(curriculum, overrides=overrides),
        {each.metadata.spec.name: each for each in checkpoints},
        mlagents_checkpoints,
    )


def _prepared(checkpoint: Checkpoint, name: str, given_keys: Collection[str]) -> Checkpoint:
    """Give a checkpoint its folder's name, and drop the live settings that were given anew."""
    metadata = checkpoint.metadata
    sections = "default_settings", f"behaviors.{name}"
    overrides = {
        key: override
        for key, override in metadata.overrides.items()
        if not any(_is_given(f"{each}.{LIVE_SETTINGS.get(key)}", given_keys) for each in sections)
    }
    changes = {"spec": replace(metadata.spec, name=name), "overrides": overrides}
    return checkpoint._replace(metadata=metadata.model_copy(update=changes))


def _is_given(key: str, given_keys: Collection[str]) -> bool:
    return any(f"{given}.".startswith(f"{key}.") for given in given_keys)


def _rename_damaged_after(intact: Path) -> None:
    """Rotation would otherwise keep the damaged checkpoints in place of the new ones."""
    paths = find_checkpoints(intact.parent)
    for path in paths[paths.index(intact) + 1 :]:
        try:
            move(path, path.with_suffix(".damaged"))
        except OSError as error:
            raise CorralError(f"Cannot rename the damaged {path}: {error.strerror}.") from None
