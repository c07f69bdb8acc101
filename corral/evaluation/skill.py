"""Choosing a run's policies by their skill or by a stat, for `corral export`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from corral.evaluation.ranking import lineup
from corral.evaluation.scores import behavior_score, score_models
from corral.evaluation.session import EvaluationRequest, Session
from corral.runtime.settings.remembered import Command
from trainer_service.config.base import nearest_name
from trainer_service.config.parsing.merging import overlay
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.limits import Limit, describe_breaches, total_excess
from trainer_service.core.scoring.score import Rank
from trainer_service.runs.stored_run import Checkpoint, StoredRun, skill_shares

log = logging.getLogger(__name__)

_FAR_SHARE = 0.2
_FAR_STAT_SHARE = 0.1  # of the value that was asked for

_Levels = Mapping[str, Sequence[Checkpoint]]
"""Each behaviour's policies that have scores, weakest first."""


def choose_levels(
    run: StoredRun,
    shares: Sequence[float],
    stats: Sequence[tuple[str, float]],
    request: EvaluationRequest,
) -> dict[Path, Checkpoint]:
    """Find each behaviour's policy nearest to each share and stat, by the path for its model.

    A policy that learns fast changes within an episode, so the policies are played if there is a
    build: the one in the request, or else the one that this user trained the run in.

    Raises:
        CorralError: The run has no scored policies within its limits, no policy has recorded a
            stat, or the request's build has failed.
    """
    levels = {name: run.skill_levels(name).scored for name in run.behaviors}
    if request.episodes:
        levels |= _measure_levels(run, request)
    chosen = {}
    errors = []
    for name, own in levels.items():
        if not own:
            continue
        newest = run.newest_metadata(name)
        try:
            allowed = _within_limits(name, own, newest.limits if newest else [])
            for share in shares:
                chosen[run.skill_model_path(name, share)] = _nearest(name, allowed, share)
            for key, value in stats:
                path = run.stat_model_path(name, key, value)
                chosen[path] = _nearest_by_stat(name, allowed, key, value)
        except CorralError as error:
            errors.append(str(error))
    if errors and (len(levels) == 1 or not chosen):
        raise CorralError("\n".join(errors))
    for sentence in errors:  # The other behaviours still get their models.
        log.warning("%s", sentence)
    if not chosen:
        flag = "--skill" if shares else "--stat"
        raise CorralError(
            f"{flag} needs the folder of a run that has a score. {run.path} is not such a folder."
        )
    return chosen


def _within_limits(
    behavior: str, levels: Sequence[Checkpoint], limits: Sequence[Limit]
) -> list[Checkpoint]:
    allowed = [each for each in levels if not total_excess(limits, _stats_of(each))]
    if not allowed:
        closest = min(levels, key=lambda each: total_excess(limits, _stats_of(each)))
        breaches = " ".join(describe_breaches(limits, _stats_of(closest)))
        raise CorralError(f"No policy of {behavior} is within its limits. At best: {breaches}")
    if len(allowed) < len(levels):
        log.info(
            "%d of %d policies of %s are within its limits.", len(allowed), len(levels), behavior
        )
    return allowed


def _stats_of(level: Checkpoint) -> Mapping[str, float]:
    return level.metadata.score.stats if level.metadata.score else {}


def _nearest_by_stat(
    behavior: str, levels: Sequence[Checkpoint], key: str, value: float
) -> Checkpoint:
    """Of policies that are equally near, take the strongest."""
    recorded = [each for each in reversed(levels) if key in _stats_of(each)]
    if not recorded:
        nearest = nearest_name(key, {name for each in levels for name in _stats_of(each)})
        hint = f"Did you mean {nearest!r}?" if nearest else "Give --env to play the policies."
        raise CorralError(f"No policy of {behavior} has recorded the stat {key!r}. {hint}")
    values = [_stats_of(each)[key] for each in recorded]
    index = int(np.abs(np.subtract(values, value)).argmin())
    is_far = abs(values[index] - value) > _FAR_STAT_SHARE * abs(value)
    log.log(
        logging.WARNING if is_far else logging.INFO,
        "The policy of %s nearest to %s=%g has %.4g. Those to choose from have %.4g to %.4g.",
        behavior,
        key,
        value,
        values[index],
        min(values),
        max(values),
    )
    return recorded[index]


def _measure_levels(run: StoredRun, request: EvaluationRequest) -> _Levels:
    """Play the policies if there is a build. Only a build that the request names must work."""
    if request.flags.get("env_settings", {}).get("env_path"):
        return _play_levels(run, request)
    in_own_build = _in_own_build(run, request)
    if in_own_build is None:
        log.info("These scores are from training. To measure each policy in a build, give --env.")
        return {}
    try:
        return _play_levels(run, in_own_build)
    except CorralError as error:
        log.warning("The policies cannot be played, so training's scores are used. %s", error)
        return {}


def _in_own_build(run: StoredRun, request: EvaluationRequest) -> EvaluationRequest | None:
    """Return the request with the build that this user trained the run in, if there is one."""
    command = Command.read(run)
    if command is None or command.env_path is None:
        return None
    flags = {
        "env_settings": {"env_path": command.env_path, "env_args": command.env_args},
        "engine_settings": {"no_graphics": run.settings().engine_settings.no_graphics},
    }
    return replace(request, flags=overlay(flags, dict(request.flags)))


def _play_levels(run: StoredRun, request: EvaluationRequest) -> _Levels:
    """A model would play its own opponents, so behaviours that have any keep their scores."""
    settings = run.settings()
    names = [name for name in run.behaviors if not settings.for_behavior(name).has_opponents]
    if not names:
        return {}
    session = Session(request)
    with session.running():
        return {name: _play_behavior(session, run, name) for name in names}


def _play_behavior(session: Session, run: StoredRun, behavior: str) -> list[Checkpoint]:
    """Score each policy with the run's last parameters, which its exported model then records."""
    kept = run.skill_levels(behavior)
    policies = [*kept.early, *kept.scored]
    measured = []
    for number, policy in enumerate(policies, start=1):
        log.info("Playing %s, %d of %d.", policy.path.name, number, len(policies))
        results = score_models(session, lineup(session, behavior, policy.path))
        score = behavior_score(results, behavior)
        changes = {"score": score, "rank": Rank(0, score.mean), "curriculum": run.curriculum()}
        metadata = policy.metadata.model_copy(update=changes)
        measured.append((score.mean, number, policy._replace(metadata=metadata)))
    return [policy for *_, policy in sorted(measured)]


def _nearest(behavior: str, levels: Sequence[Checkpoint], share: float) -> Checkpoint:
    places = skill_shares(levels)
    index = int(np.abs(np.subtract(places, share)).argmin())
    weakest = levels[0].metadata.score
    score = levels[index].metadata.score
    strongest = levels[-1].metadata.score
    assert weakest and score and strongest  # noqa: PT018
    noun = "game" if levels[index].metadata.self_play else "episode"
    is_far = abs(places[index] - share) > _FAR_SHARE
    log.log(
        logging.WARNING if is_far else logging.INFO,
        "The policy of %s nearest to %g is at %.2f: it scores %s, between %.4g and %.4g.",
        behavior,
        share,
        places[index],
        score.describe(noun),
        weakest.mean,
        strongest.mean,
    )
    return levels[index]
