"""A behaviour's progress as one line, for a terminal or a notebook."""

from datetime import timedelta

from trainer_service.core.run_stats import BehaviorStats


def describe_progress(behavior: BehaviorStats) -> str:
    figures = [f"step {behavior.step:,}", f"{behavior.steps_per_s:,.0f}/s"]
    if behavior.training and behavior.steps_per_s > 0:
        left_s = (behavior.max_steps - behavior.step) / behavior.steps_per_s
        figures.append(f"{timedelta(seconds=round(min(left_s, 1e9)))} left")
    if behavior.mean_reward is not None:
        figures.append(f"reward {behavior.mean_reward:.4g}")
    if behavior.mean_group_reward is not None:
        figures.append(f"group {behavior.mean_group_reward:.4g}")
    if behavior.elo is not None:
        figures.append(f"ELO {behavior.elo:.0f}")
    return "  ".join(figures)
