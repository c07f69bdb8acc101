"""Choosing the best policy under self-play: the one whose worst opponent does it least harm."""

from collections.abc import Callable, Sequence

from trainer_service.core.protocol import LATEST_SNAPSHOT, Contestant
from trainer_service.core.scoring.limits import Limit, total_excess
from trainer_service.core.scoring.score import Rank
from trainer_service.learner.self_play.league import League
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.skill_levels import SkillLevels, most_crowded

_MAX_CANDIDATES = 12
_CHOICES_PER_SNAPSHOT = 4


class HardestToBeat:
    """Holds a checkpoint from about the time of each snapshot, and judges it by that snapshot."""

    def __init__(
        self,
        behavior: str,
        league: League,
        take_policy: Callable[[], Checkpoint],
        limits: Sequence[Limit],
    ) -> None:
        """`take_policy` returns the present policy."""
        self._behavior = behavior
        self._league = league
        self._take_policy = take_policy
        self._limits = limits
        self._candidates: dict[int, Checkpoint] = {}  # by snapshot, oldest first
        self._due_step = 0

    def choose(self, levels: SkillLevels, step: int, *, is_final: bool) -> SkillLevels:
        """Return the levels with a new best: the newest policy that is not clearly worse."""
        pool = self._league.self_play_pool(self._behavior)
        if pool is None or not pool.has_winners or (step < self._due_step and not is_final):
            return levels
        self._due_step = step + pool.settings.save_steps // _CHOICES_PER_SNAPSHOT
        present = _ranked(self._take_policy())
        held = {number: each for number, each in self._candidates.items() if number in pool.steps}
        best = levels.best
        is_best_evicted = best is not None and best.metadata.step < min(pool.steps.values())
        if best and not is_best_evicted and not self._candidates:  # The run has been resumed.
            nearest = min(pool.steps, key=lambda each: abs(pool.steps[each] - best.metadata.step))
            held[nearest] = best
        held.setdefault(max(pool.steps), present)
        if len(held) > _MAX_CANDIDATES:
            del held[list(held)[most_crowded([each.metadata.step for each in held.values()])]]
        self._candidates = held

        number, chosen = self._hardest({**held, LATEST_SNAPSHOT: present})
        pool.protected = number
        assert chosen.metadata.rank is not None
        assert chosen.metadata.score is not None
        # Only its rating still compares a policy that has left the pool.
        if chosen is best or (
            is_best_evicted
            and not levels.is_beaten_by(chosen.metadata.rank, chosen.metadata.score, self._limits)
        ):
            return levels
        return levels.with_best(chosen)

    def _hardest(self, candidates: dict[int, Checkpoint]) -> tuple[int, Checkpoint]:
        top_class = max(map(self._class_of, candidates.values()))
        rivals = self._league.rivals(self._behavior)
        worst_shares = {
            number: self._league.results.worst_share(Contestant(self._behavior, number), rivals)
            for number, each in candidates.items()
            if self._class_of(each) == top_class
        }
        top = max(worst_shares.values(), key=lambda share: share.mean)
        close = [each for each, share in worst_shares.items() if not share.is_clearly_below(top)]
        return close[-1], candidates[close[-1]]

    def _class_of(self, policy: Checkpoint) -> tuple[int, float]:
        """A later lesson outranks any result, and so does breaking the limits less."""
        metadata = policy.metadata
        assert metadata.rank is not None
        stats = metadata.score.stats if metadata.score else {}
        return metadata.rank.lessons, -total_excess(self._limits, stats)


def _ranked(policy: Checkpoint) -> Checkpoint:
    score = policy.metadata.score
    assert score is not None
    rank = Rank(sum(policy.metadata.curriculum.lessons.values()), score.mean)
    return policy._replace(metadata=policy.metadata.model_copy(update={"rank": rank}))
