"""A run's progress in words, for a terminal, a notebook or the browser page."""

from datetime import timedelta

from trainer_service.core.run_stats import BehaviorStats

BOTTLENECK_ADVICE = {
    "environment": "the environment; add players or training areas",
    "inference": "inference; add workers",
    "updating": "the learner's updates; give it a GPU or more cores",
    "network": "the link between workers and learner",
}


def time_left(behavior: BehaviorStats) -> timedelta | None:
    """Estimate the time to `max_steps`, if the behaviour is training."""
    if not (behavior.training and behavior.steps_per_s > 0):
        return None
    left_s = (behavior.max_steps - behavior.step) / behavior.steps_per_s
    return timedelta(seconds=round(min(left_s, 1e9)))


def describe_progress(behavior: BehaviorStats) -> str:
    figures = [f"step {behavior.step:,}", f"{behavior.steps_per_s:,.0f}/s"]
    if (left := time_left(behavior)) is not None:
        figures.append(f"{left} left")
    if behavior.mean_reward is not None:
        figures.append(f"reward {behavior.mean_reward:.4g}")
    if behavior.mean_group_reward is not None:
        figures.append(f"group {behavior.mean_group_reward:.4g}")
    if behavior.elo is not None:
        figures.append(f"ELO {behavior.elo:.0f}")
    return "  ".join(figures)
