"""A run's progress in words, for a terminal, a notebook or the browser page."""

from datetime import timedelta

from trainer_service.core.stats.run_stats import BehaviorStats

BOTTLENECK_ADVICE = {
    "environment": "the environment; add players or training areas",
    "inference": "inference; add workers",
    "updating": "the learner's updates; give it a GPU or more cores",
    "network": "the link between workers and learner",
}


def time_left(behavior: BehaviorStats) -> timedelta | None:
    """Estimate the time to `max_steps`, if the behaviour is training towards it."""
    if not (behavior.training and behavior.steps_per_s > 0 and behavior.step < behavior.max_steps):
        return None
    left_s = (behavior.max_steps - behavior.step) / behavior.steps_per_s
    return timedelta(seconds=max(1, round(min(left_s, 1e9))))


def describe_progress(behavior: BehaviorStats) -> str:
    figures = [f"step {behavior.step:,}", f"{behavior.steps_per_s:,.0f}/s"]
    if (left := time_left(behavior)) is not None:
        figures.append(f"{left} left")
    if score := behavior.score:
        name = "reward" if behavior.elo is None else "ELO"
        margin = "" if score.low is None else f" +/- {_two_digits(score.estimate.margin)}"
        figures.append(f"{name} {score.mean:.4g}{margin}")
    return "  ".join(figures)


def describe_score(behavior: BehaviorStats) -> str | None:
    """Format a behaviour's score with its name, interval and count, if it has one."""
    if behavior.score is None:
        return None
    if behavior.elo is not None:
        return f"ELO {behavior.score.describe('game')}"
    if behavior.mean_group_reward is not None:
        return f"mean reward, with the group's, {behavior.score.describe('group')}"
    return f"mean reward {behavior.score.describe()}"


def describe_win_rates(behavior: BehaviorStats) -> dict[str, str]:
    return {
        f"against {each.model}": f"{each.share:.1%} of the points in {each.games:,} games"
        for each in behavior.win_rates
    }


def describe_scene_stats(behavior: BehaviorStats) -> dict[str, str]:
    """Format the scene's stats by key. Those that have a limit come first, and name it."""
    if behavior.score is None:
        return {}
    stats = behavior.score.stats
    figures = {key: f"{value:.4g}" for key, value in sorted(stats.items())}
    limited = {}
    for limit in behavior.limits:
        verdict = "broken" if limit.excess(stats) else "met"
        limited[limit.stat] = f"{figures.pop(limit.stat, '-')} ({limit.describe()}: {verdict})"
    return limited | figures


def _two_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"
