"""Several evaluations side by side, as plain text. Callers must pass it through `printable`."""

from collections.abc import Collection, Iterator, Sequence

from corral.cli.display.tables import format_estimate, format_table
from corral.evaluation.comparing import Round, differences, rivals_of_first
from corral.evaluation.scores import Evaluation

_MAX_STAT_COLUMNS = 8


def describe_rounds(
    rounds: Sequence[Round],
    failures: Sequence[Sequence[str]],
    swept: Collection[str],
    gated_stats: Collection[str],
    missing: int,
) -> str:
    """Format a row for each result, and then say which is worst and which differences are clear."""
    results = [each for results in rounds for each in results]
    has_failed = [bool(own) for results, own in zip(rounds, failures, strict=True) for _ in results]
    labels = label_results(results, swept)
    recorded = {key for each in results for key in each.stats}
    keys = sorted(recorded, key=lambda key: (key not in gated_stats, key))[:_MAX_STAT_COLUMNS]
    rows = [
        (
            label,
            format_estimate(each.full_score.estimate) if each.full_score else "-",
            *(each.stats.get(key, "-") for key in keys),
            "failed" if is_failure else "",
        )
        for label, each, is_failure in zip(labels, results, has_failed, strict=True)
    ]
    lines = format_table(("", "mean return", *keys, ""), rows)
    if len(recorded) > len(keys):
        lines.append(f"Add --json to see {len(recorded) - len(keys):,} more stats.")
    lines.append("")
    if missing:
        lines.append(f"{missing:,} round(s) were not played to the end.")
    elif swept:
        lines += _describe_worst(results, has_failed, labels)
    lines += _describe_differences(rounds, swept)
    return "\n".join(lines).rstrip()


def label_results(results: Sequence[Evaluation], swept: Collection[str]) -> list[str]:
    """Name each result by whatever tells it from the others."""
    has_behaviors = len({each.behavior for each in results}) > 1
    has_teams = len({each.team for each in results}) > 1
    has_rivals = len({(each.behavior, each.model) for each in results}) > len(
        {each.behavior for each in results}
    )
    labels = []
    for each in results:
        words = describe_values(each, swept)
        words += [each.behavior] * has_behaviors
        words += [f"team {each.team}"] * has_teams
        words += [each.model] * (has_rivals or not words)
        labels.append(" ".join(words))
    return labels


def describe_values(result: Evaluation, swept: Collection[str]) -> list[str]:
    return [f"{name}={result.parameters[name]}" for name in swept]


def _describe_worst(
    results: Sequence[Evaluation], has_failed: Sequence[bool], labels: Sequence[str]
) -> Iterator[str]:
    """Returns compare only within a behaviour. A row that has failed is worse than any other."""
    for behavior in dict.fromkeys(each.behavior for each in results):
        rows = [
            (not is_failure, each.score, label)
            for each, is_failure, label in zip(results, has_failed, labels, strict=True)
            if each.behavior == behavior and each.score is not None
        ]
        if rows:
            _, score, label = min(rows)
            yield f"The worst is {label}, with a mean return of {score:.4g}."


def _describe_differences(rounds: Sequence[Round], swept: Collection[str]) -> Iterator[str]:
    pairs = list(rivals_of_first(rounds))
    for result, first in pairs:
        of_return, *of_stats = differences(result, first, len(pairs))
        where = "".join(f" at {value}" for value in describe_values(result, swept))
        if of_return.is_clear:
            direction = "higher" if of_return.mean > of_return.other_mean else "lower"
            yield f"{result.model} has a clearly {direction} return than {first.model}{where}."
        else:
            yield f"{result.model} and {first.model} have no clear difference in return{where}."
        for key, mean, other_mean, is_clear in of_stats:
            if is_clear:
                yield f"  Its {key} clearly differs: {mean:.4g} against {other_mean:.4g}."
