"""The results of playing models, as plain text. Callers must pass the text through `printable`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from corral.cli.display.matches import describe_tournament
from corral.cli.display.tables import NUMBER, PERCENT, format_estimate, format_table
from corral.evaluation.distillation import ModelReport
from corral.evaluation.ranking import RankedCheckpoint
from corral.evaluation.scores import Evaluation
from trainer_service.core.scoring.confidence import Estimate

_MAX_STATS = 40


def describe_evaluations(results: Sequence[Evaluation]) -> str:
    lines: list[str] = []
    has_teams = any(result.team for result in results)
    for result in results:
        lines += _describe_evaluation(result, has_teams=has_teams)
    lines += _describe_scene_stats(results[0].stat_estimates)  # Every result has the same stats.
    return "\n".join(lines)


def _describe_evaluation(result: Evaluation, *, has_teams: bool) -> Iterator[str]:
    agents = f"{result.behavior}, team {result.team}" if has_teams else result.behavior
    heading = f"{agents}, by {result.model} in {len(result.episodes):,} episode(s)"
    means = {"return": result.reward, "group return": result.group_reward, "length": result.length}
    figures = [f"{name} {format_estimate(mean)}" for name, mean in means.items() if mean]
    if figures:
        yield f"{heading}: mean {', '.join(figures)}"
    else:
        yield f"{heading}: no score"
    if result.group_reward and result.full_score:
        yield f"  score, the sum of both returns: {result.full_score.describe('group')}"


def _describe_scene_stats(estimates: Mapping[str, Estimate]) -> Iterator[str]:
    stats = sorted(estimates.items())
    for key, estimate in stats[:_MAX_STATS]:
        yield f"  {key}: {format_estimate(estimate)}, from {estimate.samples:,} sample(s)"
    if len(stats) > _MAX_STATS:
        yield f"  Add --json to see {len(stats) - _MAX_STATS:,} more stats."


def describe_likeness(label: str, result: Evaluation) -> str:
    """Format a table of a model's actions in play, beside those of the recording."""
    assert result.likeness is not None
    recording, differences = result.likeness
    rows = [(figure, value, result.actions[figure]) for figure, value in recording.items()]
    lines = format_table((result.behavior, "recording", label), rows)
    lines.append("Shown what was recorded, the model differs from the recorded actions:")
    for action, difference in differences.items():
        is_branch = action.startswith("branch")
        amount = f"in {difference:.1%} of decisions" if is_branch else f"by {difference:.3g}"
        lines.append(f"  {action}: {amount}")
    return "\n".join(lines)


def describe_ranking(ranking: Sequence[RankedCheckpoint]) -> str:
    """Format a table of checkpoints for each behaviour, in the ranking's order."""
    by_behavior: dict[str, list[RankedCheckpoint]] = defaultdict(list)
    for checkpoint in ranking:
        by_behavior[checkpoint.behavior].append(checkpoint)
    tables = [_ranking_table(name, checkpoints) for name, checkpoints in by_behavior.items()]
    return "\n\n".join(tables)


def _ranking_table(behavior: str, checkpoints: Sequence[RankedCheckpoint]) -> str:
    if checkpoints[0].games:
        heading = "share of the points"
        style = PERCENT
    else:
        heading = "mean return"
        style = NUMBER
    rows = [
        (
            checkpoint.model,
            f"{checkpoint.step:,}",
            format_estimate(checkpoint.score, style),
            " ".join(checkpoint.breaches),
        )
        for checkpoint in checkpoints
    ]
    lines = format_table((behavior, "step", heading, ""), rows)
    if checkpoints[0].games:
        lines += ["", *describe_tournament(checkpoints)]
    return "\n".join(lines)


def describe_distillation(behavior: str, teacher: ModelReport, student: ModelReport) -> str:
    """Format a table that compares a behaviour's teacher with its student."""
    teacher_figures = _model_figures(teacher)
    student_figures = _model_figures(student)
    rows: list[Sequence[str | float]] = [
        (label, teacher_figures[label], student_figures[label]) for label in teacher_figures
    ]
    by_model = teacher.score.stats, student.score.stats
    keys = sorted({key for stats in by_model for key in stats})[:_MAX_STATS]
    rows += [(key, *(stats.get(key, "-") for stats in by_model)) for key in keys]
    return "\n".join(format_table((behavior, "teacher", "student"), rows))


def _model_figures(report: ModelReport) -> dict[str, str]:
    model = report.model
    return {
        "mean return": format_estimate(report.score.estimate),
        "steps of training": f"{model.info.step:,}",
        "weights": f"{model.weights:,}",
        "file": f"{model.nbytes / 1000:,.0f} kB",
        "a decision, on this CPU": f"{model.time_decision() * 1e6:,.0f} us",
    }
