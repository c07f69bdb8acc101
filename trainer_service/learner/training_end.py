"""When a behaviour's training ends: at `max_steps`, at `max_time`, or else at a plateau."""

import math
from collections.abc import Callable

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.saving.status_files import StopReason

NO_STEP_LIMIT = 2**63 - 1  # People also write max_steps: 2e31 for "never stop".
_MIN_STEPS = 200_000
_MIN_STEPS_PER_AGENT = 20_000  # Many agents take many steps before their first episodes end.
_MIN_TIMED_S = 2.0  # A shorter stretch of training says little about its rate.


class TrainingEnd:
    """Works out the step at which one behaviour's training will end, as far as can be known yet.

    Attributes:
        reason: Which limit gives `expected_step`.
        expected_step: For the schedules and the progress bars. Under `max_time` it is an estimate.
        step_limit: The step past which no more steps are trained on.
    """

    def __init__(self, step: int, elapsed_s: Callable[[], float]) -> None:
        """`elapsed_s` is the run's clock, which goes on over resumes."""
        self.reason: StopReason = "max_steps"
        self.expected_step = NO_STEP_LIMIT
        self.step_limit = NO_STEP_LIMIT
        self._first_step = step
        self._elapsed_s = elapsed_s
        self._first_step_s = elapsed_s()
        self._most_agents = 0
        self._improved_step: int | None = None

    def record_agents(self, agents: int) -> None:
        self._most_agents = max(self._most_agents, agents)

    def update(self, settings: BehaviorSettings, step: int, progress: ProgressTracker) -> None:
        self._improved_step = progress.last_improvement.step if progress.last_improvement else None
        self.reason = "max_steps"
        if settings.has_max_steps:
            self.step_limit = min(settings.max_steps, NO_STEP_LIMIT)
        elif settings.max_time is not None:
            self.step_limit = NO_STEP_LIMIT
        elif settings.self_play:  # Its opponents improve too, so its returns show no progress.
            self.step_limit = max(settings.max_steps, _MIN_STEPS_PER_AGENT * self._most_agents)
        else:
            self.reason = "plateau"
            self.step_limit = self._end_of_plateau(settings, lesson_start=progress.first_step)
        self.expected_step = self.step_limit
        if settings.max_time is not None and step < self.step_limit:
            self._apply_max_time(settings, settings.max_time, step)

    def describe(self) -> str:
        """Say why training has ended and how to go on, to follow the behaviour's name."""
        if self.reason != "plateau":
            return f"has reached its {self.reason}. Raise {self.reason} to train it further."
        since = f" since step {self._improved_step:,}" if self._improved_step else ""
        return f"has not improved{since}, so its training ends. To train it further, add --resume."

    def _end_of_plateau(self, settings: BehaviorSettings, lesson_start: int) -> int:
        """Wait as long for the next improvement as this lesson took to bring the last one.

        A resume counts as a new start, since the user evidently wants more training.
        """
        least_steps = max(_MIN_STEPS, _MIN_STEPS_PER_AGENT * self._most_agents)
        start = max(lesson_start, self._first_step)
        if self._improved_step is None:  # A sparse reward may take long to find.
            return start + max(least_steps, settings.max_steps)
        return max(start + least_steps, 2 * self._improved_step - lesson_start)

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
