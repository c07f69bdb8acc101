"""What the rules judge a behaviour by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.protocol import Episode
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.experience import Experience
from trainer_service.diagnostics.progress import MeanReturn, ReturnTrend

RECENT_UPDATES = 5
RECENT_PROBES = 5
TRIAL_STEPS = 40_000  # Before this many steps, a flat return means nothing.
CLEAR_ERRORS = 5.0  # A difference of this many standard errors is not chance.


class PolicyProbe(NamedTuple):
    """Totals over some steps. The lists have an element for each of the first discrete choices.

    Attributes:
        allowed: The steps in which the choice was not masked.
        expected: How often sampling would take the choice.
        likeliest: How often deterministic play would take the choice.
        goal_effect: How far the actions move when steps swap their goals, or 0 without a goal.
        observation_effect: The same, when steps swap all of their observations.
    """

    steps: float
    allowed: list[float]
    expected: list[float]
    likeliest: list[float]
    goal_effect: float
    observation_effect: float


def add_probes(probes: Sequence[PolicyProbe]) -> PolicyProbe:
    return PolicyProbe(*(np.sum(column, axis=0).tolist() for column in zip(*probes, strict=True)))


class LimitEvidence(NamedTuple):
    """A limit, and how the steering of its parameter goes.

    Attributes:
        has_given_up: Whether the limit has stayed broken at the parameter's greatest weight.
        changes_reward: Whether the rewards have grown far larger since steering began.
    """

    limit: Limit
    weight: float = 0.0
    has_given_up: bool = False
    changes_reward: bool = False


class Cycle(NamedTuple):
    """An opponent that the policy clearly beat at one step, and clearly lost to at a later one."""

    opponent: str
    won_step: int
    won_share: float
    lost_step: int
    lost_share: float


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One behaviour's statistics at the start of an update.

    Attributes:
        episodes: The latest episodes, including those from before a resume.
        steps_without_episode: The steps since an episode last ended.
        lesson_steps: The steps since the environment parameters last changed.
        progress: How the mean return has moved in this lesson.
        last_improvement: The last mean return of this lesson that was clearly a new best.
        began_untrained: Whether this lesson began with a new policy.
        actions_have_effect: None until enough steps have been sampled to tell.
        updates: The statistics of the last `RECENT_UPDATES` updates, by TensorBoard tag.
        open_lessons: The environment parameters whose next lesson waits for this behaviour.
        unreported_stats: The stats that lessons wait for and that have never come, by parameter.
        known_tags: The TensorBoard tags of the last summary.
        best_model: The name of the best model's file.
        changed_observations: How this Play's observations differ from the learned ones, if at all.
        games_without_winner: How many self-play games have ended, if too few had a winner.
        weak_start: The finding of `StartWatch`, which does not wait for an update.
        probe: The sum of the latest probes of the policy, once there are enough.
    """

    settings: BehaviorSettings
    experience: Experience
    episodes: Collection[Episode] = ()
    steps_without_episode: int = 0
    lesson_steps: int = 0
    progress: ReturnTrend | None = None
    last_improvement: MeanReturn | None = None
    began_untrained: bool = True
    actions_have_effect: bool | None = None
    updates: Sequence[Mapping[str, float]] = ()
    has_passed_lesson: bool = False
    open_lessons: Sequence[str] = ()
    unreported_stats: Mapping[str, str] = field(default_factory=dict)
    known_tags: Collection[str] = ()
    best_model: str = ""
    changed_observations: str = ""
    games_without_winner: int = 0
    cycle: Cycle | None = None
    weak_start: Finding | None = None
    limits: Sequence[LimitEvidence] = ()
    probe: PolicyProbe | None = None

    def typical(self, tag: str) -> float | None:
        """Return a statistic's median, if all of the recent updates have reported it."""
        values = [update[tag] for update in self.updates if tag in update]
        return median(values) if len(values) >= RECENT_UPDATES else None

    @property
    def has_reward(self) -> bool:
        if self.experience.has_reward:
            return True
        return any(episode.reward or episode.group_reward for episode in self.episodes)

    @property
    def has_learned(self) -> bool:
        progress = self.progress
        return progress is not None and progress.best.exceeds(progress.start, CLEAR_ERRORS)

    @property
    def is_too_early(self) -> bool:
        """Whether the run is too short, and has learned too little, to be called healthy."""
        return not self.has_learned and self.experience.steps < TRIAL_STEPS

    @property
    def imitates(self) -> bool:
        return bool(self.settings.demo_paths)

    @property
    def explores(self) -> bool:
        """Whether there is an intrinsic reward, such as curiosity's."""
        return bool(self.settings.reward_signals.enabled.keys() - {"extrinsic", "gail"})
