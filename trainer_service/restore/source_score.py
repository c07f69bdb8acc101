"""The score of the checkpoint that a run is initialised from, and why the run might fall short."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, ValidationError

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.scene_change import SceneChange
from trainer_service.core.scoring.score import Score
from trainer_service.diagnostics.weak_start import SourceScore
from trainer_service.runs import mlagents
from trainer_service.runs.checkpoint import Checkpoint


class _MLAgentsEntry(BaseModel):
    """One checkpoint in ML-Agents' `training_status.json`."""

    steps: int
    reward: FiniteFloat | None = None


class _MLAgentsStatus(BaseModel):
    checkpoints: list[_MLAgentsEntry] = []
    elo: float | None = None


def find_source_score(
    initial: Checkpoint | Path,
    settings: BehaviorSettings,
    change: SceneChange,
    left_out: Sequence[str],
) -> SourceScore | None:
    """Return None if there are no mean returns to compare, as under self-play.

    Args:
        initial: A path is a checkpoint of ML-Agents.
        left_out: The modules that did not fit.
    """
    if settings.self_play:
        return None
    cause = _likely_cause(change, left_out)
    if isinstance(initial, Path):
        # ML-Agents' figure leaves out the group's reward.
        score = None if settings.trainer_type == "poca" else _read_mlagents_score(initial)
        return SourceScore(score, cause) if score else None
    metadata = initial.metadata
    if metadata.settings.get("self_play") or metadata.score is None or metadata.score.low is None:
        return None
    lessons = metadata.curriculum.in_force()
    return SourceScore(metadata.score, cause, {n: each.value.values for n, each in lessons.items()})


def _read_mlagents_score(path: Path) -> Score | None:
    folder = path.absolute().parent
    try:
        status = _MLAgentsStatus.model_validate(
            mlagents.read_status(folder.parent).get(folder.name)
        )
    except ValidationError:
        return None
    step = path.stem.rpartition("-")[2]
    if path.name == mlagents.CHECKPOINT:
        step = str(mlagents.newest_step(folder))
    reward = {str(each.steps): each.reward for each in status.checkpoints}.get(step)
    return None if reward is None or status.elo is not None else Score(reward)


def _likely_cause(change: SceneChange, left_out: Sequence[str]) -> str:
    old = change.old
    new = change.new
    if any(module.startswith("policy.") for module in left_out):
        return (
            "Parts of its policy did not fit, and started afresh. Use the trainer_type and the "
            "network_settings that it was trained with, or change its size with corral distill."
        )
    if new.reorders_images_of(old):
        return "Its images are now read in another order, and must be learned again."
    causes = [
        f"The sensor {new.observations[index].name!r} {match.description}."
        for index, match in change.sensors.items()
        if match.description
    ]
    if any(match.is_resized for match in change.sensors.values()):
        causes.append("If its entries came or went elsewhere, start again with --changed-at.")
    causes += [f"The sensor {sensor.name!r} is gone." for sensor in change.removed_sensors]
    if old.actions != new.actions:
        causes.append(
            "Its actions have changed. The old ones must keep their places, and new ones start "
            "random."
        )
    return " ".join(causes) or (
        "Its observations may have another order, scale or meaning now, or its actions another "
        "effect. If you have changed the rewards or made the task harder, the fall is expected."
    )
