"""The settings of a student that `corral distill` trains, and the scoring of both models."""

from typing import Any, NamedTuple

from corral.evaluation.scores import behavior_score, score_models
from corral.evaluation.session import EvaluationRequest, Session
from trainer_service.core import plugins
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.score import Score
from trainer_service.runs.stored_run import Checkpoint, StoredRun
from workers.rollout.unity_model import UnityModel

_MIN_STEPS = 20_000
_MAX_STEPS = 2_000_000
_CLONING = {"strength": 3.0, "num_epoch": 16}


class StudentSize(NamedTuple):
    """The student's network and training length. A None is derived from the teacher."""

    hidden_units: int
    num_layers: int | None
    max_steps: int | None


class ModelReport(NamedTuple):
    """A model, and its score."""

    model: UnityModel
    score: Score


def find_teachers(run: StoredRun, *, best: bool) -> dict[str, Checkpoint]:
    """Read each behaviour's newest or best checkpoint, or raise `CorralError` if there is none."""
    teachers = {}
    for name in run.behaviors:
        checkpoint = run.best_checkpoint(name) if best else run.newest_checkpoint(name)
        if checkpoint is not None:
            teachers[name] = checkpoint
        elif best:
            raise CorralError(f"{name} has no best checkpoint, since it has not had a score.")
    if not teachers:
        raise CorralError(
            f"{run.path} has no checkpoints of corral. If it is a run of ML-Agents, first "
            "resume it with corral train --resume."
        )
    return teachers


def student_settings(
    teacher: Checkpoint, size: StudentSize, target: float | None
) -> dict[str, Any]:
    """Return the student's behaviour settings: PPO or POCA under `--auto`, cloning the teacher.

    Training on the rewards as well gives the student a critic, so that it can be trained further.

    Args:
        target: The teacher's mean return. It becomes `target_reward`, except under self-play.
    """
    stored = teacher.metadata.settings
    network = stored["network_settings"]
    encoder = network["vis_encode_type"]
    if plugins.is_local(encoder):
        # Loading raises if the user has not trusted this plugin. Check now, because a plugin that
        # the student's settings name is trusted as if the user had named it.
        plugins.ENCODERS.load(encoder)
    default_steps = min(max(teacher.metadata.step // 10, _MIN_STEPS), _MAX_STEPS)
    steps = size.max_steps or default_steps
    extrinsic = stored["reward_signals"].get("extrinsic") or {}
    return {
        "auto": True,
        "trainer_type": "poca" if stored["trainer_type"] == "poca" else "ppo",
        "network_settings": {
            "hidden_units": size.hidden_units,
            "num_layers": size.num_layers or network["num_layers"],
            "layer_norm": False,  # Layer norm would add to the cost of a decision.
            "vis_encode_type": encoder,
            "goal_conditioning_type": network["goal_conditioning_type"],
            "memory": network["memory"],
        },
        "reward_signals": {"extrinsic": {"gamma": extrinsic.get("gamma", 0.99)}},
        "behavioral_cloning": {"teacher": str(teacher.path), "steps": steps, **_CLONING},
        "self_play": stored["self_play"] and stored["self_play"] | {"opponents": []},
        "versus": stored.get("versus"),
        "limits": stored.get("limits"),
        "mean_actions": teacher.metadata.has_mean_actions,
        "max_steps": steps,
        "target_reward": None if stored["self_play"] or stored.get("versus") else target,
        "summary_freq": max(1, steps // 10),
    }


def report_on(request: EvaluationRequest) -> dict[str, ModelReport]:
    """Evaluate the request's models, and return each behaviour's model and score."""
    session = Session(request)
    with session.running():
        results = score_models(session, session.models)
    models_by_path = {str(model.path): model for model in session.models.models}
    return {
        each.behavior: ModelReport(
            models_by_path[each.model], behavior_score(results, each.behavior)
        )
        for each in results
    }
