"""What the rules judge a behaviour by."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.protocol import Episode
from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.experience import Experience
from trainer_service.diagnostics.progress import Progress

RECENT_UPDATES = 5
TRIAL_STEPS = 40_000  # Until then, a flat return means nothing.
CLEAR_ERRORS = 5.0  # standard errors


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One behaviour's statistics at the start of an update.

    Attributes:
        episodes: The last ones, from before a resume too.
        steps_without_episode: Since an episode last ended.
        lesson_steps: Since the environment parameters last changed.
        progress: Over those steps.
        began_untrained: Whether those steps began with a new policy.
        actions_have_effect: None while that is unknown.
        updates: The statistics of the last `RECENT_UPDATES` updates, by TensorBoard tag.
        open_lessons: The environment parameters whose next lesson waits for this behaviour.
        unreported_stats: By parameter: the stat that its lesson waits for, if none has come.
        known_tags: Those of the last summary.
        best_model: The name of its file.
        changed_observations: How this Play's are unlike those that were learned, if they are.
        games_without_winner: Under self-play, how many have ended, if too few were decided.
        weak_start: What `StartWatch` has found, which does not wait for an update.
    """

    settings: BehaviorSettings
    experience: Experience
    episodes: Collection[Episode] = ()
    steps_without_episode: int = 0
    lesson_steps: int = 0
    progress: Progress | None = None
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
    weak_start: Finding | None = None

    def typical(self, tag: str) -> float | None:
        """Return a statistic's median, if all of the recent updates have reported it."""
        values = [update[tag] for update in self.updates if tag in update]
        return median(values) if len(values) >= RECENT_UPDATES else None

    @property
    def has_reward(self) -> bool:
        return self.experience.has_reward or any(e.reward or e.group_reward for e in self.episodes)

    @property
    def has_learned(self) -> bool:
        progress = self.progress
        return progress is not None and progress.best.exceeds(progress.start, CLEAR_ERRORS)

    @property
    def is_too_early(self) -> bool:
        """Whether a rule may yet find a fault, which only learning or enough steps rules out."""
        return not self.has_learned and self.experience.steps < TRIAL_STEPS

    @property
    def imitates(self) -> bool:
        return bool(self.settings.demo_paths)

    @property
    def explores(self) -> bool:
        """Whether there is an intrinsic reward, such as curiosity's."""
        return bool(self.settings.reward_signals.enabled.keys() - {"extrinsic", "gail"})
