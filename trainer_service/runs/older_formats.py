"""Reading the checkpoints and statistics of earlier releases. Nothing else knows how they differ.

Format 1 (0.1.0) kept no Unity package and no tables in the spec, whose defaults describe it.
Format 2 (0.2.0) scored a policy by the last episodes to end, or by one side's last reward.
"""

import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trainer_service.config.parsing.document import read_document
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import LATEST_SNAPSHOT, Episode
from trainer_service.core.scoring.score import RECENT_EPISODES, Score, score_episodes

_Fields = dict[str, Any]


def upgrade(fields: _Fields, run: Path) -> _Fields:
    """Convert a checkpoint's metadata to the present format, but keep its `format_version`."""
    if fields["format_version"] == 1 and _read_images_channels_first(run):
        fields["spec"]["package"] = {"image_order_override": "chw"}
    curriculum = fields["curriculum"]
    # In format 1, a zero stands for a parameter that has no smoothed measure yet.
    smoothed = dict(curriculum.get("smoothed", {}))
    curriculum["smoothed"] = {name: value for name, value in smoothed.items() if value}
    curriculum["episodes"] = {
        behavior: [Episode(reward, decisions=1, lesson=0) for reward in rewards]
        for behavior, rewards in dict(curriculum.pop("rewards", {})).items()
    }
    score = score_episodes([Episode(*each) for each in fields["recent_episodes"]])
    if self_play := fields.get("self_play"):
        score = Score(self_play["ratings"][str(LATEST_SNAPSHOT)])
    fields["score"] = asdict(score) if score else None
    fields["rank"] = fields.pop("merit", None)
    fields["due_step"] = _due_step(fields["step"], fields["settings"])
    return fields


def upgrade_tensors(tensors: dict[str, Array]) -> None:
    """Give a normaliser that counted samples only for a whole sensor its count for each entry."""
    for name in list(tensors):
        if found := re.fullmatch(r"(.*\bnormalizer\.sensors\.\d+\.)mean", name):
            tensors.setdefault(f"{found[1]}skipped", np.zeros(tensors[name].shape, np.int64))


def upgrade_stats(fields: _Fields) -> _Fields:
    """Give each behaviour in a `stats.json` a score, without an interval, if it lacks the key."""
    for behavior in dict(fields["behaviors"]).values():
        if "score" in behavior or behavior["mean_reward"] is None:
            continue
        mean = behavior.get("elo")
        if mean is None:
            mean = behavior["mean_reward"] + (behavior.get("mean_group_reward") or 0.0)
        behavior["score"] = {"mean": mean, "episodes": min(behavior["episodes"], RECENT_EPISODES)}
    return fields


def has_doubtful_rank(best: _Fields, newest: _Fields) -> bool:
    """Whether the faults of format 2's scores may have chosen this best checkpoint."""
    if best["format_version"] > 2:
        return False
    if self_play := newest["settings"]["self_play"]:
        # A rating below the initial rating means that the learner was told that it always loses.
        return bool(newest["score"] and newest["score"]["mean"] < self_play["initial_elo"])
    # If the finished episodes cover few of the steps, only the shortest episodes had ended.
    lengths = [Episode(*each).decisions for each in best["recent_episodes"]]
    mean_length = fmean(lengths) if lengths else 0
    return bool(best["episodes"] * mean_length < best["step"] / 4)


def _read_images_channels_first(run: Path) -> bool:
    """Format 1 kept the order of images only in the run's configuration."""
    with suppress(CorralError, LookupError, TypeError):
        env = read_document(run / "configuration.yaml")["env_settings"]
        return bool(env["uncompressed_image_order"] == "chw")
    return False


def _due_step(step: int, settings: _Fields) -> int:
    """A checkpoint was taken at most about two updates after the round step at which it was due."""
    interval = settings["checkpoint_interval"]
    if settings["even_checkpoints"] and settings["keep_checkpoints"] > 0:
        interval = max(1, settings["max_steps"] // settings["keep_checkpoints"])
    due: int = settings["max_steps"] if step >= settings["max_steps"] else step - step % interval
    slack = min(2 * settings["hyperparameters"]["buffer_size"], due / 2)
    return due if step - due <= slack else step
