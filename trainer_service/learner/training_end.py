"""When a behaviour's training ends: at `max_steps`, at `max_time`, or else at a plateau."""

import math
from collections.abc import Callable

from trainer_service.config.auto import Measurements
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.saving.status_files import StopReason

NO_STEP_LIMIT = 2**63 - 1  # People also write max_steps: 2e31 for "never stop".
_MIN_STEPS = 200_000
_MIN_STEPS_PER_AGENT = 20_000  # Many agents take many steps before their first episodes end.
_MIN_EPISODES = 300  # Twice as many as `ProgressTracker` needs to see any improvement.
_MIN_TIMED_S = 2.0  # A shorter stretch of training says little about its rate.


class TrainingEnd:
    """Works out the step at which one behaviour's training will end, as far as can be known yet.

    Attributes:
        reason: Which limit gives `expected_step`.
        expected_step: For the schedules and the progress bars. Under `max_time` it is an estimate.
        step_limit: The step past which no more steps are trained on.
    """

    def __init__(self, step: int, elapsed_s: Callable[[], float], *, needs_fixed_end: bool) -> None:
        """Know no end until the first `update`.

        Args:
            elapsed_s: The run's clock, which goes on over resumes.
            needs_fixed_end: Whether a lesson waits for a share of `max_steps`.
        """
        self.reason: StopReason = "max_steps"
        self.expected_step = NO_STEP_LIMIT
        self.step_limit = NO_STEP_LIMIT
        self._first_step = step
        self._elapsed_s = elapsed_s
        self._first_step_s = elapsed_s()
        self._needs_fixed_end = needs_fixed_end
        self._improved_step: int | None = None

    def update(
        self, settings: BehaviorSettings, step: int, progress: ProgressTracker, scene: Measurements
    ) -> None:
        least_steps = max(
            _MIN_STEPS,
            _MIN_STEPS_PER_AGENT * scene.agents,
            round(_MIN_EPISODES * scene.episode_length),
        )
        self._improved_step = progress.last_improvement.step if progress.last_improvement else None
        self.reason = "max_steps"
        if settings.has_max_steps:
            self.step_limit = min(settings.max_steps, NO_STEP_LIMIT)
        elif settings.max_time is not None:
            self.step_limit = NO_STEP_LIMIT
        elif self._needs_fixed_end:
            self.step_limit = settings.max_steps
        elif settings.self_play:  # Its opponents improve too, so its returns show no progress.
            self.step_limit = max(settings.max_steps, least_steps)
        else:
            self.reason = "plateau"
            self.step_limit = self._end_of_plateau(settings, progress.first_step, least_steps)
        self.expected_step = self.step_limit
        if settings.max_time is not None and step < self.step_limit:
            self._apply_max_time(settings, settings.max_time, step)

    def describe(self) -> str:
        """Say why training has ended and how to go on, to follow the behaviour's name."""
        if self.reason != "plateau":
            return f"has reached its {self.reason}. Raise {self.reason} to train it further."
        since = f" since step {self._improved_step:,}" if self._improved_step else ""
        return f"has not improved{since}. To train it further, give --max-steps or --max-time."

    def _end_of_plateau(
        self, settings: BehaviorSettings, lesson_start: int, least_steps: int
    ) -> int:
        """Wait as long for the next improvement as this lesson took to bring the last one."""
        if self._improved_step is None:  # A sparse reward may take long to find.
            return lesson_start + max(least_steps, settings.max_steps)
        return lesson_start + max(least_steps, 2 * (self._improved_step - lesson_start))

    def _apply_max_time(self, settings: BehaviorSettings, max_time_s: float, step: int) -> None:
        now_s = self._elapsed_s()
        if now_s >= max_time_s:
            self.reason = "max_time"
            self.expected_step = self.step_limit = step
            return
        if step == self._first_step:  # The players are still starting.
            self._first_step_s = now_s
        timed_s = now_s - self._first_step_s
        if timed_s >= _MIN_TIMED_S:
            steps_left = (step - self._first_step) / timed_s * (max_time_s - now_s)
            self.expected_step = min(self.step_limit, step + math.ceil(steps_left))
        elif not settings.has_max_steps:
            self.expected_step = step + settings.max_steps
