"""A run's statistics from its checkpoints, for when `stats.json` lacks them."""

from collections.abc import Mapping

from trainer_service.core.protocol import LATEST_SNAPSHOT
from trainer_service.core.scoring.score import mean_group_reward
from trainer_service.core.stats.run_stats import BehaviorStats, Finding, RunStats, TimeUse
from trainer_service.runs.metadata import CheckpointMetadata


def stats_of_checkpoints(run_id: str, newest: Mapping[str, CheckpointMetadata]) -> RunStats:
    """Describe a run by each behaviour's newest checkpoint. Its state is left empty."""
    last = max(newest.values(), key=lambda each: each.elapsed_s)
    return RunStats(
        run_id=run_id,
        state="",
        elapsed_s=last.elapsed_s,
        workers=0,
        behaviors={name: stats_of_checkpoint(each) for name, each in newest.items()},
        lessons=dict(last.curriculum.lessons),
        history=[],
        cursor=0,
        time=TimeUse(),
        parameters=dict(last.curriculum.overrides),
        steered=dict(last.curriculum.weights),
    )


def stats_of_checkpoint(metadata: CheckpointMetadata) -> BehaviorStats:
    return BehaviorStats(
        step=metadata.step,
        max_steps=metadata.settings["max_steps"]
        if metadata.end_step is None
        else metadata.end_step,
        training=False,
        episodes=metadata.episodes,
        mean_reward=metadata.mean_reward,
        losses={},
        steps_per_s=0.0,
        policy_version=metadata.policy_version,
        ledger=metadata.ledger,
        mean_group_reward=mean_group_reward(metadata.recent_episodes),
        elo=metadata.self_play.ratings.get(LATEST_SNAPSHOT) if metadata.self_play else None,
        score=metadata.score,
        limits=metadata.limits,
        findings=[Finding(**each) for each in metadata.evidence.get("findings", ())],
    )
