"""Formats a tuning trial's state, score and searched values for the log and the ranking."""

from corral.tuning.records import StatGoal, TrialRecord


def describe_state(trial: TrialRecord) -> str:
    if trial.state == "stopped early" and trial.progress:
        return f"stopped at {trial.progress.percent}%"
    if trial.state == "finished" and trial.progress and trial.progress.excess:
        return "finished outside its limits"
    return trial.state


def describe_score(
    trial: TrialRecord, goal: StatGoal | None, *, ranks_by_games: bool
) -> str | float:
    """Return the self-play result as text, the score as a number, or "-" if there is neither."""
    if trial.share:
        return f"{trial.share.mean:.1%} of the points in {trial.share.samples:,} games"
    if ranks_by_games or trial.state == "failed" or trial.progress is None:
        return "-"
    return trial.progress.score * (goal.sign if goal else 1)


def describe_values(trial: TrialRecord) -> str:
    return ", ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in trial.values.items()
    )
