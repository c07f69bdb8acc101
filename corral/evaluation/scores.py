"""Scoring models by their returns."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from corral.evaluation.likeness import Likeness, compare_with_recording
from corral.evaluation.models import ModelSet
from corral.evaluation.session import Session
from trainer_service.config.limits import read_limits
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.core.scoring.confidence import Estimate, estimate
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.scoring.score import Score, score_episodes
from workers.envs.environment import PlayerLostError
from workers.evaluation.counted_episodes import CountedEpisode, CountedEpisodes
from workers.evaluation.evaluator import BrainEvaluation, Evaluator, SceneFaultError
from workers.rollout.memories import AgentMemories
from workers.rollout.unity_model import UnityModel

log = logging.getLogger(__name__)

STOPPED_EARLY = "The evaluation was stopped before the end."
_JSON_KEYS = {"reward": "return", "group_reward": "group_return"}
_MIN_SAMPLED_CHOICES = 30  # A rarer choice may have been only exploration.
_MAX_KEPT_SHARE = 0.1


class NothingPlayedError(CorralError):
    """An evaluation has ended before any episode did."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How one team of one behaviour played.

    Attributes:
        model: The file that played.
        reward: The mean return, without group reward. None after a fault that could flatter it.
        group_reward: The mean over the groups, or None if there are none.
        length: The mean number of decisions in an episode.
        episodes: The counted episodes, in the order in which they ended.
        stats: What the whole scene recorded with StatsRecorder during the counted episodes,
            aggregated as the scene asks.
        stat_estimates: The same figures, with their counts and intervals.
        summed_stats: The keys of the stats that are totals.
        limits: The bounds on the stats with which the model was trained.
        actions: Figures of each action, such as `action 0: change per decision`.
        likeness: The comparison with the recording of `--like`, if it is of this behaviour.
        parameters: The value or sampler of each environment parameter.
        faults: Crashes, invalid values, overdue episodes, models that never played, and a time
            limit that ran out.
        is_complete: Whether all the episodes that were asked for have finished.
    """

    behavior: str
    team: int
    model: str
    reward: Estimate | None
    group_reward: Estimate | None
    length: Estimate | None
    episodes: list[CountedEpisode] = field(repr=False)
    stats: dict[str, float]
    stat_estimates: dict[str, Estimate]
    summed_stats: list[str]
    limits: list[Limit]
    actions: dict[str, float]
    likeness: Likeness | None
    seed: int
    parameters: dict[str, str]
    faults: list[str]
    is_complete: bool

    @property
    def score(self) -> float | None:
        """The mean return plus the mean group return, as `--target-reward` measures it."""
        return self.full_score.mean if self.full_score else None

    @property
    def full_score(self) -> Score | None:
        """`score` with its count, its interval and its stats."""
        score = score_episodes(self.episodes) if self.reward else None
        return score and score.with_stats(self.stats_per_episode(len(self.episodes)))

    def stats_per_episode(self, episodes: int) -> dict[str, float]:
        """Return `stats` as training has them: with each total shared among so many episodes."""
        return {
            key: value / episodes if key in self.summed_stats else value
            for key, value in self.stats.items()
        }

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["episodes"] = [episode._asdict() for episode in self.episodes]
        fields["stat_estimates"] = {
            key: each._asdict() for key, each in self.stat_estimates.items()
        }
        fields["score"] = asdict(self.full_score) if self.full_score else None
        return {
            _JSON_KEYS.get(key, key): value._asdict()
            if isinstance(value, Estimate | Likeness)
            else value
            for key, value in fields.items()
        }


def score_models(
    session: Session, models: ModelSet, *, awaits_all: bool = False
) -> list[Evaluation]:
    """Play the models, and return each brain's result. After Ctrl-C, the ended episodes count.

    Args:
        awaits_all: Give the behaviour of every model some time to appear.

    Raises:
        CorralError: The models do not fit the scene, or nothing was played.
    """
    faults = []
    awaited = models.models if awaits_all else []
    evaluator = Evaluator(models.choose, session.request.episodes, awaited=awaited)
    try:
        session.play(evaluator)
    except (PlayerLostError, SceneFaultError) as error:
        faults.append(str(error))
    by_brain = sorted(evaluator.by_brain.items())
    if not faults:
        _check_some_episode_finished(evaluator)
    elif not by_brain:  # The JSON must still tell of the fault.
        by_brain = [_unplayed_brain(model) for model in models.models]
    minor_faults = list(evaluator.harmless_faults.values())
    if not faults:
        unplayed = evaluator.unplayed(models.models)
        minor_faults += [f"{model.path} has played no behavior." for model in unplayed]
    minor_faults += _describe_overdue_episodes(evaluator)
    stats = evaluator.stats.estimates()

    likenesses = {} if faults else _compare_with_recording(session, evaluator)
    _warn_of_lost_choices(evaluator)

    results = []
    for brain, (model, _, counted) in by_brain:
        # A fault cuts the longest episodes short, so the mean of the others could be anything.
        scored = [] if faults else counted.finished
        trials = [each.trial for each in scored]
        group_rewards = [each.group_reward for each in scored if each.group_reward is not None]
        results.append(
            Evaluation(
                behavior=brain.behavior,
                team=brain.team,
                model=str(model.path),
                reward=estimate([each.reward for each in scored], trials),
                group_reward=estimate(group_rewards),
                length=estimate([each.decisions for each in scored], trials),
                episodes=counted.finished,
                stats={key: each.mean for key, each in stats.items()},
                stat_estimates=stats,
                summed_stats=sorted(evaluator.stats.sums),
                limits=read_limits(model.info.limits or {}),
                actions=evaluator.tallies[brain].figures() if brain in evaluator.tallies else {},
                likeness=likenesses.get(brain),
                seed=session.settings.env_settings.seed,
                parameters=session.parameters,
                faults=[*faults, *minor_faults],
                is_complete=counted.is_complete and not faults,
            )
        )
    return results


def _compare_with_recording(session: Session, evaluator: Evaluator) -> dict[Brain, Likeness]:
    """Compare each brain that the recording fits, or raise `CorralError` if it fits none."""
    path = session.request.like
    if path is None:
        return {}
    likenesses = {}
    errors = []
    for brain, spec in evaluator.specs.items():
        try:
            likenesses[brain] = compare_with_recording(evaluator.by_brain[brain].model, spec, path)
        except CorralError as error:
            errors.append(error)
    if not likenesses:
        raise errors[0]
    return likenesses


def _warn_of_lost_choices(evaluator: Evaluator) -> None:
    for brain, sampled in evaluator.sampled_tallies.items():
        taken = evaluator.tallies[brain].choice_counts
        rows = zip(sampled.spec.choice_places, sampled.choice_counts, taken, strict=True)
        for (branch, choice), sampled_count, count in rows:
            is_usual = sampled_count >= max(_MIN_SAMPLED_CHOICES, 0.05 * sampled.decisions)
            if is_usual and count <= _MAX_KEPT_SHARE * sampled_count:
                log.warning(
                    "Deterministic play of %s loses choice %d of branch %d: it was taken %d "
                    "time(s), where sampling would have taken it %d times.%s",
                    brain.behavior,
                    choice,
                    branch,
                    count,
                    sampled_count,
                    " Try --mean-actions instead." if sampled.spec.continuous_size else "",
                )


def _check_some_episode_finished(evaluator: Evaluator) -> None:
    if not evaluator.by_brain:
        raise NothingPlayedError("No episode has finished.")
    if not any(score_episodes(state.episodes.finished) for state in evaluator.by_brain.values()):
        raise NothingPlayedError(
            "No episode has finished. If episodes never end, set Max Step on the Agent."
        )


def _unplayed_brain(model: UnityModel) -> tuple[Brain, BrainEvaluation]:
    """Stand in for the brain of a model whose scene failed before any agent appeared."""
    brain = Brain(model.info.behavior or model.path.stem)
    no_episodes = CountedEpisodes(1, counts_groups=False)
    return brain, BrainEvaluation(model, AgentMemories(0), no_episodes)


def _describe_overdue_episodes(evaluator: Evaluator) -> list[str]:
    sentences = []
    for brain, state in sorted(evaluator.by_brain.items()):
        if overdue := sum(episode.is_unfinished for episode in state.episodes.finished):
            sentences.append(
                f"{overdue:,} episode(s) of {brain.behavior!r} did not end, and count with their "
                "return so far. Set Max Step on the Agent."
            )
    return sentences


def behavior_score(results: Sequence[Evaluation], behavior: str) -> Score:
    """Score a behaviour over all its teams.

    Raises:
        CorralError: The evaluation was not complete.
    """
    if not all(each.is_complete for each in results):
        raise CorralError(" ".join(results[0].faults) or STOPPED_EARLY)
    episodes = [
        episode for each in results if each.behavior == behavior for episode in each.episodes
    ]
    score = score_episodes(episodes)
    if score is None:
        raise CorralError(f"No episode of {behavior!r} has finished.")
    return score.with_stats(results[0].stats_per_episode(len(episodes)))
