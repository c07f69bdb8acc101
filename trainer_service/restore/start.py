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
    """The checkpoint that one behaviour starts from. At most one of the first three is set.

    Attributes:
        resumed: The behaviour's own checkpoint in this run.
        resumed_mlagents: The behaviour's own checkpoint, if ML-Agents trained this run last.
        initial: Another run's checkpoint. A path is a checkpoint of ML-Agents.
        changed_at: Where the sensors have changed since `initial`.
    """

    resumed: Checkpoint | None = None
    resumed_mlagents: Path | None = None
    initial: Checkpoint | Path | None = None
    changed_at: ChangedEntries | None = None

    @property
    def source(self) -> Checkpoint | Path | None:
        return self.resumed or self.resumed_mlagents or self.initial


@dataclass(frozen=True)
class RunStart:
    """The state that a run starts from.

    Attributes:
        checkpoints: The checkpoint that each behaviour resumes from, in the order of saving.
        mlagents_checkpoints: The file that each behaviour resumes from, if ML-Agents saved it.
        observed: What each behaviour has observed so far in the Play that began this new run.
    """

    settings: RunSettings
    run_uuid: str
    curriculum: CurriculumState
    checkpoints: dict[str, Checkpoint]
    mlagents_checkpoints: dict[str, Path]
    observed: Mapping[str, ObservationProfile] = field(default_factory=dict)

    @property
    def summaries(self) -> list[Summary]:
        """The stored summaries of all behaviours, oldest first."""
        summaries = (summary for each in self.checkpoints.values() for summary in each.history)
        return sorted(summaries, key=lambda summary: summary.elapsed_s)

    @property
    def elapsed_s(self) -> float:
        return max((each.metadata.elapsed_s for each in self.checkpoints.values()), default=0.0)

    @property
    def learning_team(self) -> int | None:
        """The self-play team that was learning when the run was last saved."""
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
    """Decide what a run starts from, and set aside the files of any training that is undone.

    Args:
        folder: The run's folder, which the caller has claimed.
        given_keys: The dotted keys that the user has just set. They replace any `corral set`.

    Raises:
        CorralError: A behaviour has checkpoints, and none can be used.
    """
    options = settings.checkpoint_settings
    if resume_from is not None:
        rewind(folder, resume_from)
    stored = StoredRun(folder.path)
    checkpoints: list[Checkpoint] = []
    mlagents_checkpoints: dict[str, Path] = {}
    if options.resume:
        checkpoints, mlagents_checkpoints = _find_resumed(folder, stored, settings, given_keys)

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


def _find_resumed(
    folder: RunFolder, stored: StoredRun, settings: RunSettings, given_keys: Collection[str]
) -> tuple[list[Checkpoint], dict[str, Path]]:
    """Return the checkpoints to resume: corral's in the order of saving, and ML-Agents' by name."""
    is_training = not settings.checkpoint_settings.inference
    checkpoints = []
    mlagents_checkpoints = {}
    for name in stored.behaviors:
        is_unlisted = name not in settings.behaviors and not settings.default_settings
        if is_unlisted or settings.is_frozen(name):
            continue
        if newest := stored.newest_checkpoint(name):
            if is_training and newest.opponents and settings.for_behavior(name).versus:
                raise CorralError(
                    f"{name} was trained by self-play, and versus would drop its snapshots. Use "
                    "--opponent instead, or start a new run with --initialize-from."
                )
            if is_training:
                _rename_damaged_after(newest.path)
            checkpoints.append(_prepared(newest, name, given_keys))
        elif path := stored.mlagents_checkpoint(name):
            if is_training:
                set_superseded_aside(folder, name)
            mlagents_checkpoints[name] = path
    checkpoints.sort(key=lambda checkpoint: checkpoint.metadata.elapsed_s)
    return checkpoints, mlagents_checkpoints


def _prepared(checkpoint: Checkpoint, name: str, given_keys: Collection[str]) -> Checkpoint:
    """Give a checkpoint its folder's name, and drop the live settings that were given anew."""
    metadata = checkpoint.metadata
    overrides = {}
    for key, override in metadata.overrides.items():
        setting = LIVE_SETTINGS.get(key)
        dotted_keys = [f"default_settings.{setting}", f"behaviors.{name}.{setting}"]
        if not any(_is_given(dotted_key, given_keys) for dotted_key in dotted_keys):
            overrides[key] = override
    changes = {"spec": replace(metadata.spec, name=name), "overrides": overrides}
    return checkpoint._replace(metadata=metadata.model_copy(update=changes))


def _is_given(key: str, given_keys: Collection[str]) -> bool:
    """Whether the user has set this dotted key, or any key under it."""
    return any(f"{given}.".startswith(f"{key}.") for given in given_keys)


def _rename_damaged_after(intact: Path) -> None:
    """Rename the checkpoints after the last intact one, so that rotation does not keep them."""
    paths = find_checkpoints(intact.parent)
    for path in paths[paths.index(intact) + 1 :]:
        try:
            move(path, path.with_suffix(".damaged"))
        except OSError as error:
            raise CorralError(f"Cannot rename the damaged file {path}: {error.strerror}.") from None
