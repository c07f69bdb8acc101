"""The control service: `core.run_stats` to and from `control.proto`."""

from dataclasses import asdict

from trainer_service.core.run_stats import BehaviorStats, Ledger, RunStats, Summary
from trainer_service.messages.generated import control_pb2 as pb


def encode_stats(stats: RunStats) -> pb.GetStatsResponse:
    """Encode the answer to `GetStats`.

    Args:
        stats: The run as it stands.
    """
    fields = asdict(stats)
    # protobuf 5 takes a dict for any message but a map's value.
    fields["behaviors"] = {name: pb.BehaviorStats(**b) for name, b in fields["behaviors"].items()}
    return pb.GetStatsResponse(**fields)


def decode_stats(response: pb.GetStatsResponse) -> RunStats:
    """Do the reverse of `encode_stats`.

    Args:
        response: What the learner sent.
    """
    return RunStats(
        run_id=response.run_id,
        state=response.state,
        elapsed_s=response.elapsed_s,
        workers=response.workers,
        behaviors={name: _decode_behavior(b) for name, b in sorted(response.behaviors.items())},
        lessons=dict(sorted(response.lessons.items())),
        history=[
            Summary(s.behavior, s.step, s.elapsed_s, dict(sorted(s.scalars.items())))
            for s in response.history
        ],
        cursor=response.cursor,
    )


def _decode_behavior(stats: pb.BehaviorStats) -> BehaviorStats:
    ledger = stats.ledger
    return BehaviorStats(
        step=stats.step,
        max_steps=stats.max_steps,
        training=stats.training,
        episodes=stats.episodes,
        mean_reward=stats.mean_reward if stats.HasField("mean_reward") else None,
        episode_length=stats.episode_length if stats.HasField("episode_length") else None,
        losses=dict(sorted(stats.losses.items())),
        steps_per_s=stats.steps_per_s,
        policy_version=stats.policy_version,
        lag=stats.lag if stats.HasField("lag") else None,
        ledger=Ledger(
            decisions=ledger.decisions,
            trained=ledger.trained,
            buffered=ledger.buffered,
            not_training=ledger.not_training,
            discarded=dict(ledger.discarded),
        ),
    )
