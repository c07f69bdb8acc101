"""Environment parameters, and when their lessons advance."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from trainer_service.config.parameters import CompletionCriteria, ParameterSettings
from trainer_service.core.conversation import Episode, Lesson, Sampler
from trainer_service.core.errors import CorralError

log = logging.getLogger(__name__)

_SMOOTHING = 0.25  # the weight of the previous measure
_MAX_NAME = 256
_MAX_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class CurriculumState:
    """What a checkpoint keeps of a curriculum.

    Attributes:
        settings: Each parameter's, as plain data.
        lessons: The number of each parameter's lesson.
        overrides: Values that were set by hand.
        rewards: By behaviour, of the last episodes of this lesson.
        smoothed: Each parameter's measure.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    lessons: Mapping[str, int] = field(default_factory=dict)
    overrides: Mapping[str, float] = field(default_factory=dict)
    rewards: Mapping[str, Sequence[float]] = field(default_factory=dict)
    smoothed: Mapping[str, float] = field(default_factory=dict)


class Curriculum:
    """Moves every worker through the lessons together.

    Attributes:
        lessons: The number of each parameter's lesson.
        overrides: Values that were set by hand, each until its parameter's next lesson.
        current: What the players are told.
    """

    def __init__(
        self,
        parameters: Mapping[str, ParameterSettings],
        seed: int,
        start: CurriculumState,
        on_advance: Callable[[Lesson], None],
    ) -> None:
        """Start at the first lessons, or where a resumed run left off.

        Args:
            parameters: The `environment_parameters`.
            seed: The run's, from which samplers without one get theirs.
            start: Where to start. A value set by hand yields to its parameter's new settings.
            on_advance: Told of each new lesson.
        """
        self._parameters, self._seed, self._on_advance = parameters, seed, on_advance
        self._lock = threading.Lock()
        self.lessons: Mapping[str, int] = {
            name: min(start.lessons.get(name, 0), len(parameter.curriculum) - 1)
            for name, parameter in parameters.items()
        }
        self._settings = {name: each.model_dump(mode="json") for name, each in parameters.items()}
        self.overrides: Mapping[str, float] = {
            name: value
            for name, value in start.overrides.items()
            if start.settings.get(name) == self._settings.get(name)
        }
        self.current = Lesson(parameters=self._samplers())
        self._smoothed = {name: start.smoothed.get(name, 0.0) for name in parameters}

        lengths: dict[str, int] = {}
        for parameter in parameters.values():
            for lesson in parameter.curriculum:
                if criteria := lesson.completion_criteria:
                    longest = lengths.get(criteria.behavior, 1)
                    lengths[criteria.behavior] = max(longest, criteria.min_lesson_length)
        self._rewards = {
            name: deque(start.rewards.get(name, ()), length) for name, length in lengths.items()
        }

    def state(self) -> CurriculumState:
        """Say where it stands."""
        with self._lock:
            rewards = {name: list(recent) for name, recent in self._rewards.items()}
            return CurriculumState(
                self._settings, self.lessons, self.overrides, rewards, dict(self._smoothed)
            )

    def observe(self, behavior: str, episodes: Sequence[Episode], progress: float) -> None:
        """Take in a behaviour's news, and advance each lesson that is complete.

        Args:
            behavior: Its name.
            episodes: Those that have just finished.
            progress: Its step as a fraction of `max_steps`.
        """
        if behavior not in self._rewards:
            return
        with self._lock:
            for episode in episodes:
                # One that began under an earlier lesson says nothing about this one.
                if episode.lesson == self.current.serial:
                    self._rewards[behavior].append(episode.reward)
                    self._advance(dict(self._completed(behavior, "reward", progress)))
            self._advance(dict(self._completed(behavior, "progress", progress)))

    def set_parameter(self, name: str, value: float) -> None:
        """Give every player a value.

        Args:
            name: The configuration need not list it.
            value: A constant.

        Raises:
            CorralError: Unity could not read one of them.
        """
        if not (name.isascii() and name.isprintable() and 0 < len(name) <= _MAX_NAME):
            raise CorralError(f"A parameter's name must be 1 to {_MAX_NAME} ASCII characters.")
        if not abs(value) <= _MAX_FLOAT32:
            raise CorralError(f"{value} is not a number that Unity's 32-bit floats can hold.")
        with self._lock:
            self.overrides = {**self.overrides, name: value}
            log.info("Parameter %r is now set to %g.", name, value)
            self._publish(resets=False)

    def _completed(
        self, behavior: str, measure: str, progress: float
    ) -> Iterator[tuple[str, CompletionCriteria]]:
        rewards = self._rewards[behavior]
        for name, number in self.lessons.items():
            curriculum = self._parameters[name].curriculum
            criteria = curriculum[number].completion_criteria
            if criteria is None or number == len(curriculum) - 1:
                continue
            if (criteria.behavior, criteria.measure) != (behavior, measure):
                continue
            if len(rewards) < criteria.min_lesson_length:
                continue
            value = progress if measure == "progress" else fmean(rewards)
            if measure == "reward" and criteria.signal_smoothing:
                value = _SMOOTHING * self._smoothed[name] + (1 - _SMOOTHING) * value
                self._smoothed[name] = value
            if value > criteria.threshold:
                yield name, criteria

    def _advance(self, completed: Mapping[str, CompletionCriteria]) -> None:
        if not completed:
            return
        self.lessons = {name: n + (name in completed) for name, n in self.lessons.items()}
        for rewards in self._rewards.values():
            rewards.clear()
        for name in completed:
            lesson = self._parameters[name].curriculum[self.lessons[name]]
            log.info("Parameter %r is now in lesson %r.", name, lesson.name)
        self.overrides = {name: v for name, v in self.overrides.items() if name not in completed}
        self._publish(resets=any(criteria.require_reset for criteria in completed.values()))

    def _publish(self, *, resets: bool) -> None:
        serial = self.current.serial + 1
        self.current = Lesson(
            serial, self._samplers(), serial if resets else self.current.reset_serial
        )
        self._on_advance(self.current)

    def _samplers(self) -> dict[str, Sampler]:
        samplers = {}
        for count, (name, number) in enumerate(self.lessons.items()):
            value = self._parameters[name].curriculum[number].value
            seed = value.sampler_parameters.seed
            seed = self._seed + count if seed == -1 else seed
            samplers[name] = Sampler(value.sampler_type, value.values, seed)
        return samplers | {name: Sampler("constant", (v,)) for name, v in self.overrides.items()}
