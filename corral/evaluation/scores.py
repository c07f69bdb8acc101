"""Scoring models by their returns."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from corral.evaluation.models import ModelSet
from corral.evaluation.session import Session
from trainer_service.core.confidence import Estimate, estimate
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Brain
from trainer_service.stats.tracker import Aggregator
from workers.envs.environment import PlayerLostError
from workers.evaluation.counted_episodes import CountedEpisode, CountedEpisodes
from workers.evaluation.evaluator import BrainEvaluation, Evaluator, SceneFaultError
from workers.rollout.episodes import AgentMemories

_JSON_KEYS = {"reward": "return", "group_reward": "group_return"}


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How one team of one behaviour played.

    Attributes:
        model: The file that played.
        reward: The mean return, without group reward. None after a fault that could flatter it.
        group_reward: The mean over the groups, or None if there are none.
        length: The mean number of decisions in an episode.
        episodes: Those that were counted, in the order in which they ended.
        stats: What the whole scene recorded with StatsRecorder, aggregated as it asks.
        parameters: The value or sampler of each environment parameter.
        faults: Crashes, invalid values, models that never played, and a time limit that ran out.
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
    seed: int
    parameters: dict[str, str]
    faults: list[str]
    is_complete: bool

    @property
    def score(self) -> float | None:
        """The mean return plus the mean group return, as `--target-reward` measures it."""
        return self.reward and self.reward.mean + (
            self.group_reward.mean if self.group_reward else 0
        )

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"episodes": [each._asdict() for each in self.episodes]}
        return {
            _JSON_KEYS.get(key, key): value._asdict() if isinstance(value, Estimate) else value
            for key, value in fields.items()
        }


def score_models(
    session: Session, models: ModelSet, *, awaits_all: bool = False
) -> list[Evaluation]:
    """Play the models, and return each brain's result. After Ctrl-C, it is of those that ended.

    Args:
        awaits_all: Give the behaviour of every model some time to appear.

    Raises:
        CorralError: The models do not fit the scene, or nothing was played.
    """
    stats, faults = Aggregator(), list[str]()
    evaluator = Evaluator(
        models.choose,
        session.request.episodes,
        lambda stat: stats.add(*stat),
        awaited=models.models * awaits_all,
    )
    try:
        session.play(evaluator)
    except (PlayerLostError, SceneFaultError) as error:
        faults.append(str(error))
    by_brain = sorted(evaluator.by_brain.items())
    if faults and not by_brain:  # The JSON must still tell of the fault.
        nothing = AgentMemories(0), CountedEpisodes(1, counts_groups=False)
        by_brain = [
            (Brain(each.info.behavior or each.path.stem), BrainEvaluation(each, *nothing))
            for each in models.models
        ]
    if not (faults or any(state.episodes.finished for _, state in by_brain)):
        advice = " If they never do, set Max Step on the Agent." * bool(by_brain)
        raise CorralError(f"No episode has finished.{advice}")
    unplayed = [] if faults else evaluator.unplayed(models.models)
    minor = [
        *evaluator.harmless_faults.values(),
        *(f"{m.path} has played no behavior." for m in unplayed),
    ]

    results = []
    for brain, (model, _, counted) in by_brain:
        # A fault cuts the longest episodes short, so the mean of the others could be anything.
        scored = [] if faults else counted.finished
        trials = [each.trial for each in scored]
        results.append(
            Evaluation(
                **brain._asdict(),
                model=str(model.path),
                reward=estimate([each.reward for each in scored], trials),
                group_reward=estimate(
                    [e.group_reward for e in scored if e.group_reward is not None]
                ),
                length=estimate([each.decisions for each in scored], trials),
                episodes=counted.finished,
                stats=stats.scalars(),
                seed=session.settings.env_settings.seed,
                parameters=session.parameters,
                faults=[*faults, *minor],
                is_complete=counted.is_complete and not faults,
            )
        )
    return results


def combined_return(results: Sequence[Evaluation], behavior: str) -> Estimate:
    """Average a behaviour's return plus group return over its teams.

    Raises:
        CorralError: The evaluation was not complete.
    """
    if not all(each.is_complete for each in results):
        raise CorralError(" ".join(results[0].faults) or "It was stopped before the end.")
    own = [each for each in results if each.behavior == behavior]
    parts = [part for each in own for part in (each.reward, each.group_reward) if part]
    mean = sum(part.mean for part in parts) / len(own)
    margin = sum(part.margin for part in parts) / len(own)  # The parts may move together.
    return Estimate(mean, mean - margin, mean + margin, parts[0].samples)
