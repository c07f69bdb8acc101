"""Finding and loading what a run starts from: its own checkpoints, ML-Agents', or another run's."""

import logging
import re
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
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import UnityPackage
from trainer_service.storage.checkpoint import Checkpoint, read_checkpoint, read_newest
from trainer_service.storage.file_names import read_stems
from trainer_service.storage.metadata import (
    CurriculumState,
    SelfPlayState,
    StepCounts,
    find_checkpoints,
)
from trainer_service.storage.mlagents import runs as mlagents
from trainer_service.storage.mlagents.weights import infer_settings, read_mlagents_checkpoint
from trainer_service.storage.run_folder import RunFolder
from trainer_service.storage.tensors import check_policy_fits, initialize_from, resume_from

log = logging.getLogger(__name__)

_MLAGENTS_PACKAGE = UnityPackage(image_order_override="chw")  # ML-Agents reads all images so.
_PER_SENSOR = re.compile(r"(\.images\.|\.normalizer\.sensors\.)(\d+)(?=\.)")


class RestoredRun(NamedTuple):
    """The run-wide state to start from. The defaults are those of a new run."""

    checkpoints: Sequence[Checkpoint] = ()  # the newest of each behaviour, in the order saved
    curriculum: CurriculumState = CurriculumState()
    summaries: Sequence[Summary] = ()  # oldest first
    elapsed_s: float = 0.0
    learning_team: int | None = None


class Start(NamedTuple):
    """What one behaviour starts from: at most one of these. A path is an ML-Agents checkpoint."""

    resumed: Checkpoint | None = None
    resumed_mlagents: Path | None = None
    initial: Checkpoint | Path | None = None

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
    if not settings.checkpoint_settings.resume:
        return RestoredRun()
    restored = (_read_for_resume(name, folder, settings) for name in folder.stems)
    checkpoints = sorted(filter(None, restored), key=lambda each: each.metadata.elapsed_s)
    if not checkpoints:
        return RestoredRun(curriculum=CurriculumState(lessons=mlagents.read_lessons(folder.path)))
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
    initial = _find_initial_checkpoint(name, run)
    if initial is None and (options.resume or options.inference):
        log.warning("%s has no checkpoint, so it starts untrained.", name)
    return Start(initial=initial)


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
        if isinstance(initial, Checkpoint):
            path, source = initial.path, initial.metadata.spec
            spec.check_sensor_order(source.sensor_names, path)
            tensors, package = _renumber_sensors(initial.tensors, source, spec), source.package
        else:
            path, package = initial, _MLAGENTS_PACKAGE
            tensors = read_mlagents_checkpoint(initial, state).tensors
        _warn_of_scrambled_images(spec, package, path)
        log.info("Initializing %s from %s.", name, path)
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


def _find_initial_checkpoint(name: str, run: RunSettings) -> Checkpoint | Path | None:
    """Follow `init_path`, or else `initialize_from`. A path is one of ML-Agents' `.pt` files.

    Raises:
        CorralError: The setting leads to no usable checkpoint, and the behaviour is not just new.
    """
    path = init_path = run.for_behavior(name).init_path
    source = run.checkpoint_settings.initial_run
    if source is not None and (path is None or path.parent == Path()):
        path = source / read_stems(source).get(name, name) / (path or "")
    elif path is None:
        return None
    if path.is_file():
        return path if path.suffix == ".pt" else read_checkpoint(path)
    if checkpoint := read_newest(path) or next(path.glob(mlagents.CHECKPOINT), None):
        return checkpoint
    if source and init_path is None:
        names = ", ".join(
            folder.name
            for folder in sorted(source.glob("*/"))
            if find_checkpoints(folder) or (folder / mlagents.CHECKPOINT).exists()
        )
        if names or run.checkpoint_settings.resume:  # A resumed run's source may be long gone.
            why = f"has checkpoints only for {names}" if names else "has no checkpoints now"
            log.warning("%s starts untrained, since %s %s.", name, source, why)
            return None
    raise CorralError(f"There is no checkpoint for {name!r} at {path}.")


def _renumber_sensors(
    tensors: Mapping[str, Array], stored: BehaviorSpec, spec: BehaviorSpec
) -> dict[str, Array]:
    """Move each sensor's encoder and normaliser to its new index, if sensors have come or gone."""
    before, now = stored.sensor_names, spec.sensor_names
    moved = {i: now.index(n) for i, n in enumerate(before) if before.count(n) == now.count(n) == 1}

    def renumber(match: re.Match[str]) -> str:
        index = int(match[2])
        unmatched = "gone" if index in moved.values() else index  # A renamed sensor stays.
        return f"{match[1]}{moved.get(index, unmatched)}"

    return {_PER_SENSOR.sub(renumber, name): tensor for name, tensor in tensors.items()}


def _warn_of_scrambled_images(spec: BehaviorSpec, trained_with: UnityPackage, path: Path) -> None:
    is_reordered = spec.package.has_channels_first and spec.package.reorders_images_of(trained_with)
    if spec.depends_on_image_order and is_reordered:
        log.warning(
            "%s was trained on images in another order than %s has now, and must relearn them.",
            *(path, spec.name),
        )
