"""Finding and loading what a run starts from: its own checkpoints, ML-Agents', or another run's."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from trainer_service.compute.workshop import Workshop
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
from trainer_service.storage.mlagents.weights import read_mlagents_checkpoint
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


def restore_behavior(
    state: Mapping[str, Tensor],
    shop: Workshop,
    run: RunSettings,
    directory: Path,
    resumed: Checkpoint | None,
) -> RestoredBehavior:
    """Load the first that exists: the run's own checkpoint, ML-Agents' in its place, another run's.

    Args:
        state: The optimizer's tensors, which are overwritten.
        directory: The behaviour's folder within the run's.
    """
    spec, name, options = shop.spec, shop.spec.name, run.checkpoint_settings
    if resumed is not None:
        stored = resumed.metadata
        log.info("Resuming %s from step %d.", name, stored.step)
        resume_from(resumed, state, run.for_behavior(name).model_dump(mode="json"))
        shop.set_random_state(stored.random)
        return RestoredBehavior(
            StepCounts(stored.step, stored.ledger, stored.heard),
            stored.policy_version,
            stored.self_play or SelfPlayState(),
            resumed.opponents,
            stored.episodes,
            stored.recent_episodes,
        )
    if options.resume and (path := directory / mlagents.CHECKPOINT).exists():
        step, tensors = read_mlagents_checkpoint(path, state)
        check_policy_fits(path, tensors, state)
        log.info("Resuming %s from step %d of ML-Agents' %s.", name, step, path)
        _warn_of_scrambled_images(spec, _MLAGENTS_PACKAGE, path)
        initialize_from(path, tensors, state)
        rating = mlagents.read_rating(path)
        self_play = SelfPlayState({} if rating is None else {LATEST_SNAPSHOT: rating})
        return RestoredBehavior(StepCounts(step), self_play=self_play)
    if initial := _find_initial_checkpoint(name, run):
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
    elif options.resume or options.inference:
        log.warning("%s has no checkpoint, so it starts untrained.", name)
    return RestoredBehavior()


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
