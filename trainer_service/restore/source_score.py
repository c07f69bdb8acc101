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
    """Return the checkpoint's score, or None if returns cannot be compared, as under self-play.

    Args:
        initial: A path is a checkpoint of ML-Agents.
        left_out: The modules that did not fit.
    """
    if settings.has_opponents:
        return None
    cause = _likely_cause(change, left_out)
    if isinstance(initial, Path):
        if settings.trainer_type == "poca":  # ML-Agents' figure leaves out the group's reward.
            return None
        score = _read_mlagents_score(initial)
        return SourceScore(score, cause) if score else None
    metadata = initial.metadata
    had_opponents = metadata.settings.get("self_play") or metadata.settings.get("versus")
    if had_opponents or metadata.score is None or metadata.score.low is None:
        return None
    lessons = metadata.curriculum.in_force()
    parameters = {name: lesson.value.values for name, lesson in lessons.items()}
    return SourceScore(metadata.score, cause, parameters)


def _read_mlagents_score(path: Path) -> Score | None:
    folder = path.absolute().parent
    try:
        status = _MLAgentsStatus.model_validate(
            mlagents.read_status(folder.parent).get(folder.name)
        )
    except ValidationError:
        return None
    if status.elo is not None:  # A reward earned in self-play depends on the opponent.
        return None
    if path.name == mlagents.CHECKPOINT:
        step = str(mlagents.newest_step(folder))
    else:
        step = path.stem.rpartition("-")[2]
    reward_at_step = {str(entry.steps): entry.reward for entry in status.checkpoints}
    reward = reward_at_step.get(step)
    return None if reward is None else Score(reward)


def _likely_cause(change: SceneChange, left_out: Sequence[str]) -> str:
    """Say why the run might play worse than its source, and what the user can do about that."""
    old = change.old
    new = change.new
    if any(module.startswith("policy.") for module in left_out):
        return (
            "Parts of the checkpoint's policy did not fit, and started afresh. Use the "
            "trainer_type and the network_settings that the checkpoint was trained with, or change "
            "the network's size with corral distill."
        )
    if new.reorders_images_of(old):
        return "The agent's images are now read in another order, and must be learned again."
    causes = [
        f"The sensor {new.observations[index].name!r} {match.description}."
        for index, match in change.sensors.items()
        if match.description
    ]
    if any(match.is_resized for match in change.sensors.values()):
        causes.append(
            "If the entries were added or removed elsewhere, start again with --changed-at."
        )
    causes += [f"The sensor {sensor.name!r} is gone." for sensor in change.removed_sensors]
    if old.actions != new.actions:
        causes.append(
            "The agent's actions have changed. The old actions must keep their places, and new "
            "actions start out random."
        )
    if causes:
        return " ".join(causes)
    return (
        "The agent's observations may have another order, scale or meaning now, or its actions "
        "another effect. If you have changed the rewards or made the task harder, the fall is "
        "expected."
    )
