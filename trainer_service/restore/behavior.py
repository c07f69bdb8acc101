"""Finding and loading what a run starts from: its own checkpoints, ML-Agents', or another run's."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.parsing.document import read_document
from trainer_service.config.run import RunSettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.files import move
from trainer_service.core.protocol import LATEST_SNAPSHOT, Episode
from trainer_service.core.run_stats import Summary
from trainer_service.core.scene_change import ChangedEntries, SceneChange, plain_name
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.restore.growth import grow
from trainer_service.restore.initial_checkpoint import find_initial_checkpoint, read_initial_lessons
from trainer_service.restore.mlagents_weights import infer_settings, read_mlagents_checkpoint
from trainer_service.restore.tensors import (
    check_policy_fits,
    initialize_from,
    resume_from,
    without_adam,
)
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint, read_newest
from trainer_service.runs.metadata import (
    CurriculumState,
    SelfPlayState,
    StepCounts,
    find_checkpoints,
)
from trainer_service.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

_MLAGENTS_PACKAGE = UnityPackage(image_order_override="chw")  # ML-Agents reads all images so.


class RestoredRun(NamedTuple):
    """The run-wide state to start from. The defaults are those of a new run."""

    checkpoints: Sequence[Checkpoint] = ()  # the newest of each behaviour, in the order saved
    curriculum: CurriculumState = CurriculumState()
    summaries: Sequence[Summary] = ()  # oldest first
    elapsed_s: float = 0.0
    learning_team: int | None = None


class Start(NamedTuple):
    """What one behaviour starts from: at most one checkpoint. A path is one of ML-Agents'."""

    resumed: Checkpoint | None = None
    resumed_mlagents: Path | None = None
    initial: Checkpoint | Path | None = None
    changed_at: ChangedEntries | None = None  # since `initial`

    @property
    def source(self) -> Checkpoint | Path | None:
        return self.resumed or self.resumed_mlagents or self.initial

    def settings(self) -> Mapping[str, Any] | None:
        """Return the stored settings, which for ML-Agents are only what its tensors show."""
        if isinstance(source := self.source, Path):
            return infer_settings(read_mlagents_checkpoint(source, {}).tensors)
        return source and source.metadata.settings


class RestoredBehavior(NamedTuple):
    """One behaviour's state to start from, apart from its tensors."""

    counts: StepCounts = StepCounts()
    policy_version: int = 0
    self_play: SelfPlayState = SelfPlayState()
    opponents: Mapping[int, bytes] = {}
    episode_count: int = 0
    recent_episodes: Sequence[Episode] = ()


def restore_run(folder: RunFolder, settings: RunSettings) -> RestoredRun:
    """On a resume, read the newest intact checkpoint of each behaviour that is still configured.

    Raises:
        CorralError: A behaviour has checkpoints, and none can be used.
    """
    options = settings.checkpoint_settings
    names = folder.stems if options.resume else ()
    restored = (_read_for_resume(name, folder, settings) for name in names)
    checkpoints = sorted(filter(None, restored), key=lambda each: each.metadata.elapsed_s)
    if not checkpoints:
        if options.keep_lesson and options.initial_run:
            return RestoredRun(curriculum=read_initial_lessons(options.initial_run))
        lessons = mlagents.read_lessons(folder.path) if options.resume else {}
        return RestoredRun(curriculum=CurriculumState(lessons=lessons))
    newest = checkpoints[-1].metadata
    summaries = (summary for checkpoint in checkpoints for summary in checkpoint.history)
    self_play = [each.metadata.self_play for each in checkpoints if each.metadata.self_play]
    return RestoredRun(
        checkpoints,
        newest.curriculum,
        sorted(summaries, key=lambda summary: summary.elapsed_s),
        newest.elapsed_s,
        self_play[-1].learning_team if self_play else None,
    )


def find_start(name: str, run: RunSettings, directory: Path, resumed: Checkpoint | None) -> Start:
    """Find what a behaviour starts from. `directory` is its folder within the run's.

    Raises:
        CorralError: `init_path` or `initialize_from` leads to no usable checkpoint.
    """
    options = run.checkpoint_settings
    if resumed is not None:
        return Start(resumed=resumed)
    if options.resume and (path := directory / mlagents.CHECKPOINT).exists():
        return Start(resumed_mlagents=path)
    initial = find_initial_checkpoint(name, run)
    if initial is None and (options.resume or options.inference):
        log.warning("%s has no checkpoint, so it starts untrained.", name)
    return Start(initial=initial, changed_at=options.changed_entries)


def restore_behavior(
    state: Mapping[str, Tensor], shop: Workshop, settings: BehaviorSettings, start: Start
) -> RestoredBehavior:
    """Overwrite an optimizer's tensors, `state`, with those that the behaviour starts from."""
    spec, name = shop.spec, shop.spec.name
    _check_layer_norm(start, settings)
    if resumed := start.resumed:
        stored = resumed.metadata
        log.info("Resuming %s from step %d.", name, stored.step)
        resume_from(resumed, state, settings.model_dump(mode="json"))
        shop.set_random_state(stored.random)
        return RestoredBehavior(
            StepCounts(stored.step, stored.ledger, stored.heard),
            stored.policy_version,
            stored.self_play or SelfPlayState(),
            resumed.opponents,
            stored.episodes,
            stored.recent_episodes,
        )
    if path := start.resumed_mlagents:
        step, tensors = read_mlagents_checkpoint(path, state)
        check_policy_fits(path, tensors, state)
        log.info("Resuming %s from step %d of ML-Agents' %s.", name, step, path)
        _warn_of_scrambled_images(spec, _MLAGENTS_PACKAGE, path)
        initialize_from(path, tensors, state)
        rating = mlagents.read_rating(path)
        self_play = SelfPlayState({} if rating is None else {LATEST_SNAPSHOT: rating})
        return RestoredBehavior(StepCounts(step), self_play=self_play)
    if initial := start.initial:
        path = initial.path if isinstance(initial, Checkpoint) else initial
        log.info("Initializing %s from %s.", name, path)
        if isinstance(initial, Checkpoint):
            package = initial.metadata.spec.package
            tensors = _fit_to_scene(initial, state, spec, settings, start.changed_at or {})
        else:
            package, tensors = _MLAGENTS_PACKAGE, read_mlagents_checkpoint(path, state).tensors
        _warn_of_scrambled_images(spec, package, path)
        initialize_from(path, tensors, state)
    return RestoredBehavior()


def _check_layer_norm(start: Start, settings: BehaviorSettings) -> None:
    """Layer norm has no tensors, so the weights would fit and then compute something else."""
    if (source := start.source) is None:
        return
    stored = source.metadata.settings["network_settings"] if isinstance(source, Checkpoint) else {}
    if (was_on := stored.get("layer_norm", False)) != settings.network_settings.layer_norm:
        raise CorralError(
            f"{getattr(source, 'path', source)} was trained {'with' if was_on else 'without'} "
            f"layer_norm, and would act wrongly {'without' if was_on else 'with'} it. Add --auto, "
            f"or set `layer_norm: {str(was_on).lower()}` under network_settings."
        )


def _read_for_resume(name: str, folder: RunFolder, settings: RunSettings) -> Checkpoint | None:
    directory = folder.path / folder.stems[name]
    is_configured = name in settings.behaviors or settings.default_settings
    if not (is_configured and (newest := read_newest(directory))):
        return None
    if mlagents.newest_step(directory) > newest.metadata.step:
        return None  # ML-Agents has trained the behaviour further since.
    spec = replace(newest.metadata.spec, name=name)
    if newest.metadata.format_version == 1:
        spec = replace(spec, package=_package_of_format_1(folder))
    if not settings.checkpoint_settings.inference:
        _rename_damaged_after(newest.path)
    return newest._replace(metadata=newest.metadata.model_copy(update={"spec": spec}))


def _package_of_format_1(folder: RunFolder) -> UnityPackage:
    """Format 1 kept no package version, and kept the order of images only in the configuration."""
    with suppress(CorralError, LookupError, TypeError):
        if read_document(folder.configuration)["env_settings"]["uncompressed_image_order"] == "chw":
            return UnityPackage(image_order_override="chw")
    return UnityPackage()


def _rename_damaged_after(intact: Path) -> None:
    """Rotation would otherwise keep the damaged checkpoints in place of the new ones."""
    paths = find_checkpoints(intact.parent)
    for path in paths[paths.index(intact) + 1 :]:
        try:
            move(path, path.with_suffix(".damaged"))
        except OSError as error:
            raise CorralError(f"Cannot rename the damaged {path}: {error.strerror}.") from None


def _fit_to_scene(
    initial: Checkpoint,
    state: Mapping[str, Tensor],
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    changed_at: ChangedEntries,
) -> Mapping[str, Array]:
    """Grow the saved networks if the sensors or actions differ, and log what was matched."""
    change = SceneChange(initial.metadata.spec, spec, changed_at)
    if change.is_empty:
        return initial.tensors
    log.info("%s has changed. %s", spec.name, " ".join(change.describe()))
    both = *change.old.observations, *spec.observations
    for name in changed_at.keys() - {each.name for each in both} - set(map(plain_name, both)):
        log.warning("--changed-at names %r, which is no sensor of %s.", name, spec.name)
    fresh = {name: t.detach().cpu().numpy() for name, t in without_adam(state).items()}
    return grow(without_adam(initial.tensors), fresh, change, settings)


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    is_reordered = spec.package.has_channels_first and spec.package.reorders_images_of(trained_with)
    if spec.depends_on_image_order and is_reordered:
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            *(path, spec.name),
        )
