"""Steering an environment parameter until a limit holds, as its Lagrange multiplier.

The parameter is the weight of a reward term in the scene. Its right size is unknown even to a
factor of ten, so it moves by factors, starting from the size of the scene's other rewards.
"""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

import numpy as np

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.confidence import Estimate, estimate
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.scoring.score import mean_stats
from trainer_service.diagnostics.evidence import LimitEvidence
from trainer_service.learner.curriculum import Curriculum
from trainer_service.runs.metadata import SteeringState

log = logging.getLogger(__name__)

# A weight stays for all of these, so that the policy can answer it.
_MIN_EPISODES = 10
_MIN_UPDATES = 4
_MIN_STEPS = 2000
_MIN_SHARE_OF_RUN = 1 / 30

# Weights, in units of a step's typical reward.
_LEAST_WEIGHT = 1 / 64
_FIRST_WEIGHT = 1 / 2
_GREATEST_WEIGHT = 1024
_USUAL_UNIT = 0.01  # for a scene that has given no reward yet

_GENTLE_FACTOR = 1.25
_ROUNDS_AHEAD = 4
_ROUNDS_TO_GIVE_UP = 3
_NOTICEABLE_GROWTH = 8.0  # of a step's typical reward


class ParameterSteering:
    """Raises one parameter while its stat breaks the limit, and lowers it while there is room."""

    def __init__(
        self, limit: Limit, curriculum: Curriculum, state: SteeringState | None, step: int
    ) -> None:
        assert limit.by is not None
        self._limit = limit
        self._name = limit.by
        self._curriculum = curriculum
        self.state = state or SteeringState()
        self._episodes: list[Episode] = []
        self._first_step = step

    @property
    def weight(self) -> float:
        return self._curriculum.weight(self._name)

    def add(
        self, episodes: Sequence[Episode], step: int, min_steps: float, reward_size: float
    ) -> bool:
        """Record episodes in the order in which they began, and move the weight if that is due.

        Args:
            reward_size: The root mean square of the latest steps' rewards.

        Returns:
            Whether the weight is now higher than it has ever been.
        """
        self._episodes += episodes
        if step - self._first_step < min_steps:
            return False
        weight = self.weight
        self._episodes = [each for each in self._episodes if self._weight_in(each) == weight]
        if len(self._episodes) < _MIN_EPISODES:
            return False
        sample = self._episodes
        self._episodes = []
        self._first_step = step
        values = [mean_stats([each]).get(self._limit.stat) for each in sample]
        recorded = [pair for pair in zip(values, sample, strict=True) if pair[0] is not None]
        spread = estimate([value for value in values if value is not None])
        if spread is None or self._name in self._curriculum.overrides:
            return False
        self._record_slope(np.array([(value, each.reward) for value, each in recorded]))
        mean = mean_stats(sample)[self._limit.stat]
        return self._move(
            Estimate.from_error(mean, spread.standard_error, len(sample)), reward_size
        )

    def reward_from_weight(self, episodes: Collection[Episode]) -> float:
        """Estimate the part of some episodes' mean return that the weighted reward term makes up.

        The term is taken to be the weight, times the stat, times a factor that only the scene
        knows. The factor shows in how the return's slope against the stat grows with the weight.
        """
        stat = mean_stats(episodes).get(self._limit.stat)
        products = np.array(self.state.products)
        if stat is None or np.linalg.det(products[:, :2]) <= 1e-6 * products[0, 0] * products[1, 1]:
            return 0.0  # The weight has hardly varied.
        _, factor = np.linalg.solve(products[:, :2], products[:, 2])
        has_expected_sign = (factor < 0) == (self._limit.max is not None)
        return float(factor * stat * fmean(map(self._weight_in, episodes)) * has_expected_sign)

    def evidence(self, reward_size: float) -> LimitEvidence:
        return LimitEvidence(
            self._limit,
            self.weight,
            has_given_up=self.state.rounds_at_greatest >= _ROUNDS_TO_GIVE_UP,
            changes_reward=reward_size > _NOTICEABLE_GROWTH * self.state.unit,
        )

    def _weight_in(self, episode: Episode) -> float:
        return self._curriculum.weight(self._name, episode.lesson)

    def _record_slope(self, samples: np.ndarray) -> None:
        """Add to the normal equations. `samples` is [episodes, 2]: the stat and the return."""
        stat, reward = (samples - samples.mean(axis=0)).T
        columns = np.array([stat, self.weight * stat, reward])
        products = np.array(self.state.products) + columns[:2] @ columns.T
        self.state = self.state._replace(products=products.tolist())

    def _move(self, measured: Estimate, reward_size: float) -> bool:
        limit = self._limit
        state = self.state
        unit = state.unit or reward_size or _USUAL_UNIT
        if limit.max is not None:
            excess = measured.mean - limit.max
        else:
            assert limit.min is not None
            excess = limit.min - measured.mean
        factor = _factor(excess, measured.standard_error, state.last_excess)
        weight = self.weight * factor
        greatest = max(_GREATEST_WEIGHT * unit, state.highest_weight, self.weight)
        if factor > 1:
            weight = min(weight or _FIRST_WEIGHT * unit, greatest)
        elif factor < 1 and weight < _LEAST_WEIGHT * unit:
            weight = 0.0
        is_stuck = excess > 0 and weight == greatest
        self.state = state._replace(
            unit=unit,
            last_excess=excess,
            highest_weight=max(weight, state.highest_weight),
            rounds_at_greatest=state.rounds_at_greatest + 1 if is_stuck else 0,
        )
        if weight != self.weight:
            log.debug("%s is %.4g, so %s is now %.3g.", limit.stat, measured.mean, limit.by, weight)
            self._curriculum.set_weight(self._name, weight)
        return weight > state.highest_weight


def _factor(excess: float, standard_error: float, last_excess: float) -> float:
    """Aim a little inside the limit, or else half of all models would break it.

    A policy takes several rounds to answer a weight, so a stat that is clearly moving is judged by
    where it is heading. A weight that overshoots can train a habit that is slow to undo.
    """
    change = excess - last_excess
    is_moving = bool(last_excess) and abs(change) > 2 * standard_error
    expected = excess + _ROUNDS_AHEAD * change * is_moving
    if (expected > 0) != (excess > 0):
        return 1.0
    if excess > 2 * standard_error and not (is_moving and change < 0):
        return 2.0
    if excess > -standard_error:
        return _GENTLE_FACTOR
    return 1 / _GENTLE_FACTOR if excess < -3 * standard_error else 1.0


class LimitKeeper:
    """One behaviour's limits, with the steering of those that name a parameter."""

    def __init__(
        self,
        limits: Sequence[Limit],
        curriculum: Curriculum,
        states: Mapping[str, SteeringState],
        step: int,
    ) -> None:
        """`states` are from a checkpoint, by parameter."""
        self.limits = limits
        self._steered = {
            limit.by: ParameterSteering(limit, curriculum, states.get(limit.by), step)
            for limit in limits
            if limit.by
        }

    @property
    def states(self) -> dict[str, SteeringState]:
        return {name: each.state for name, each in self._steered.items()}

    def steer(
        self, episodes: Sequence[Episode], step: int, settings: BehaviorSettings, reward_size: float
    ) -> bool:
        """As `ParameterSteering.add`, for every parameter."""
        hyperparameters = settings.hyperparameters
        answer_steps = _MIN_UPDATES * hyperparameters.buffer_size
        if not hyperparameters.is_on_policy:  # Replayed steps keep the rewards of their time.
            answer_steps = min(step, hyperparameters.buffer_size) // 4
        min_steps = max(_MIN_STEPS, answer_steps, _MIN_SHARE_OF_RUN * step)
        are_highest = [
            each.add(episodes, step, min_steps, reward_size) for each in self._steered.values()
        ]
        return any(are_highest)

    def reward_from_weights(self, episodes: Collection[Episode]) -> float:
        """Estimate what must be taken from a mean return to compare it across weights."""
        return math.fsum(each.reward_from_weight(episodes) for each in self._steered.values())

    def evidence(self, reward_size: float) -> list[LimitEvidence]:
        return [
            self._steered[limit.by].evidence(reward_size) if limit.by else LimitEvidence(limit)
            for limit in self.limits
        ]
