"""Giving past policies the scores of the episodes that they played, and keeping the best.

An episode may last for many updates, and counts only once its whole cohort has ended. So a score is
not the newest policy's. The score goes to the policy that acted in the middle of its episodes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.cohorts import Cohort
from trainer_service.core.scoring.score import (
    RECENT_EPISODES,
    Rank,
    Score,
    mean_stats,
    score_episodes,
)
from trainer_service.learner.curriculum import Curriculum
from trainer_service.learner.monitoring.steering import LimitKeeper
from trainer_service.learner.self_play.hardest_to_beat import HardestToBeat
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.skill_levels import SkillLevels, most_crowded

_MIN_EPISODES = 10
# More episodes make a score more precise, but mix more policies. So a score waits for a hundred
# episodes only while they all begin within this share of the run so far.
_MAX_SHARE_OF_RUN = 0.05
_MAX_CANDIDATES = 12
_MAX_SCORES = 200
_MIN_CANDIDATE_STEPS = 200  # SAC updates every few steps.


class BestPolicyTracker:
    """Holds the recent policies in memory until their episodes are in.

    Attributes:
        levels: The best policy and some weaker policies, which are written at the next save.
    """

    def __init__(
        self,
        levels: SkillLevels,
        take_policy: Callable[[], Checkpoint],
        curriculum: Curriculum,
        keeper: LimitKeeper,
    ) -> None:
        """`take_policy` returns the policy that has played most recently, at the present step."""
        self.levels = levels
        self._take_policy = take_policy
        self._curriculum = curriculum
        self._keeper = keeper
        self._candidates: list[Checkpoint] = []
        self._cohorts: list[Cohort] = []
        self._nearby: deque[Episode] = deque(maxlen=2 * RECENT_EPISODES)
        self._serial = 0  # the curriculum's newest task serial
        self._first_serial = 0  # the oldest serial whose episodes count
        self._began_by_hand = False  # whether `corral set` made the first serial
        self._scores: deque[Score] = deque(maxlen=_MAX_SCORES)  # since the first serial
        self._previous_step = 0
        self._is_best_blurred = False

    def add(self, cohorts: Sequence[Cohort]) -> None:
        """Record the episodes that began with the present environment parameters."""
        self._follow_curriculum()
        for cohort in cohorts:
            episodes = [each for each in cohort.episodes if each.lesson >= self._first_serial]
            if episodes:
                self._cohorts.append(cohort._replace(episodes=episodes))

    def rank_by_returns(self, step: int, *, agents: int, open_since: int, is_final: bool) -> None:
        """Note the policy that an update is about to replace, and score an earlier policy if due.

        Args:
            open_since: The step at which the oldest episode began that has not been added.
            is_final: Whether training ends here, so that fewer episodes must do.
        """
        self._follow_curriculum()
        update_steps = step - self._previous_step if self._previous_step else 0
        self._previous_step = step
        if is_final or self._is_candidate_due(step):
            self._candidates.append(self._take_policy())
            if self.levels.best is None and not is_final:
                self.levels = self.levels.with_early(self._candidates[-1])
            if len(self._candidates) > _MAX_CANDIDATES:
                steps = [candidate.metadata.step for candidate in self._candidates]
                del self._candidates[most_crowded(steps)]
        if self._has_enough_episodes(step, agents, is_final=is_final):
            self._score(update_steps)
        needed_since = self._cohorts[0].first_step if self._cohorts else open_since
        while len(self._candidates) > 1 and self._candidates[1].metadata.step <= needed_since:
            del self._candidates[0]

    def rank_by_games(self, hardest: HardestToBeat, step: int, *, is_final: bool) -> None:
        """Under self-play, returns cancel out, and only the games tell which policy is best."""
        self._cohorts.clear()
        self.levels = hardest.choose(self.levels, step, is_final=is_final)

    def _follow_curriculum(self) -> None:
        """Start afresh when the environment parameters change, since a score is of one set of them.

        A script may set values faster than a score can be made. Such values count as one set.
        """
        serial = self._curriculum.task_serial
        if serial == self._serial:
            return
        is_by_hand = self._curriculum.is_current(self._serial)
        self._serial = serial
        if is_by_hand and self._began_by_hand and not self._scores:
            return
        self._first_serial = serial
        self._began_by_hand = is_by_hand
        self._scores.clear()
        self._is_best_blurred = False
        self._candidates.clear()
        self._cohorts.clear()
        self._nearby.clear()

    def _is_candidate_due(self, step: int) -> bool:
        if not self._candidates:
            return True
        first = self._candidates[0].metadata.step
        last = self._candidates[-1].metadata.step
        return step - last >= max(_MIN_CANDIDATE_STEPS, (step - first) / (2 * _MAX_CANDIDATES))

    def _has_enough_episodes(self, step: int, agents: int, *, is_final: bool) -> bool:
        count = sum(len(cohort.episodes) for cohort in self._cohorts)
        if is_final and self.levels.best is None:
            return count > 0
        if count < max(_MIN_EPISODES, min(agents, RECENT_EPISODES)):
            return False
        span = self._cohorts[-1].first_step - self._cohorts[0].first_step
        is_long = span >= _MAX_SHARE_OF_RUN * step
        return count >= RECENT_EPISODES or is_long or is_final or not self._scores

    def _score(self, update_steps: int) -> None:
        cohorts = self._cohorts
        self._cohorts = []
        episodes = list(chain.from_iterable(cohort.episodes for cohort in cohorts))
        self._nearby.extend(episodes)
        score = score_episodes(episodes, self._nearby)
        if score is None:
            return
        score = score.with_stats(mean_stats(episodes))
        self._scores.append(score)
        self._allow_for_drift(score)
        decisions = [1 + sum(each.decisions for each in cohort.episodes) for cohort in cohorts]
        middle_step = fmean([cohort.middle_step for cohort in cohorts], decisions)
        # A candidate is taken as its policy stops playing, half an update after its middle step.
        taken_at = middle_step + update_steps / 2
        policy = min(self._candidates, key=lambda each: abs(each.metadata.step - taken_at))
        lessons = sum(policy.metadata.curriculum.lessons.values())
        comparable = score.mean - self._keeper.reward_from_weights(episodes)
        rank = Rank(lessons, comparable - score.estimate.standard_error)
        if self.levels.is_beaten_by(rank, score, self._keeper.limits):
            rivals = sum(not each.is_clearly_below(score) for each in self._scores)
            self._set_best(policy, score.as_best_of(rivals), rank)
            played_steps = 2 * (middle_step - cohorts[0].first_step)
            self._is_best_blurred = played_steps > max(middle_step / 2, 4 * update_steps)

    def _allow_for_drift(self, next_score: Score) -> None:
        """Widen the best policy's interval up to the next score, if its own score was blurred.

        Episodes that lasted for much of the run so far mix very different policies. The policy in
        their middle may then play as well as the next score shows.
        """
        best = self.levels.best
        was_blurred = self._is_best_blurred
        self._is_best_blurred = False
        if best and was_blurred and best.metadata.score and best.metadata.rank:
            self._set_best(best, best.metadata.score.reaching(next_score.mean), best.metadata.rank)

    def _set_best(self, policy: Checkpoint, score: Score, rank: Rank) -> None:
        metadata = policy.metadata.model_copy(update={"score": score, "rank": rank})
        self.levels = self.levels.with_best(policy._replace(metadata=metadata))
