"""Environment parameters, and when their lessons advance."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from statistics import fmean

from trainer_service.config.base import nearest_name
from trainer_service.config.parameters import CompletionCriteria, ParameterSettings, check_parameter
from trainer_service.config.parsing.merging import list_changes
from trainer_service.core.protocol import Episode, LearnerMessage, Lesson, PlayerStat, Sampler
from trainer_service.core.scoring.score import MAX_RECENT_EPISODES, mean_return
from trainer_service.core.stats.episode_stats import episode_stats
from trainer_service.core.stats.run_stats import LessonStats
from trainer_service.learner.ingest.worker_registry import WorkerRegistry
from trainer_service.runs.metadata import CurriculumState

log = logging.getLogger(__name__)

_SMOOTHING = 0.25  # the weight of the previous measure
_REMEMBERED_WEIGHTS = 64


class Curriculum:
    """Moves every worker through the lessons together.

    Attributes:
        lessons: The number of each parameter's lesson.
        overrides: Values from `corral set`, each valid until its parameter's next lesson.
        current: The parameters that the players are sent.
        task_serial: The newest serial that changed more than a steered parameter.
    """

    def __init__(
        self,
        parameters: Mapping[str, ParameterSettings],
        seed: int,
        start: CurriculumState,
        workers: WorkerRegistry | None = None,
        steered: Collection[str] = (),
    ) -> None:
        """Start at the first lessons, or where a resumed run left off.

        Args:
            seed: The run's seed, from which a sampler without a seed derives its own.
            start: A stored override is dropped if its parameter's settings have changed.
            steered: The parameters that limits steer. Each starts at its configured value, or 0.
        """
        self._parameters = parameters
        self._seed = seed
        self._workers = workers
        self.lessons: Mapping[str, int] = {
            name: _find_lesson(name, parameter, start) for name, parameter in parameters.items()
        }
        self._settings = {name: each.model_dump(mode="json") for name, each in parameters.items()}
        self.overrides: Mapping[str, float] = {
            name: value
            for name, value in start.overrides.items()
            if start.settings.get(name) == self._settings.get(name)
        }
        weights = {name: self._first_weight(name, start) for name in sorted(steered)}
        self._weights = deque([(0, weights)], _REMEMBERED_WEIGHTS)  # with their first serials
        self.task_serial = 0
        self.current = Lesson(parameters=self._samplers())
        self._broadcast()
        # A value set by hand also takes a new serial, so one lesson may span several.
        self._first_serial = 0
        self._smoothed = dict(start.smoothed)
        self._reported_absent: set[str] = set()

        self._episodes: dict[str, deque[Episode]] = {}  # of this lesson, by behaviour
        self._stats: dict[str, dict[str, deque[float]]] = {}  # by behaviour and tag
        self._agents: dict[str, int] = {}  # by behaviour, up to MAX_RECENT_EPISODES
        self._lengths: dict[tuple[str, str | None], int] = {}  # by behaviour, and tag or None
        self._have_endings: set[str] = set()  # the behaviours of which an episode has ended
        self._have_groups: set[str] = set()  # the behaviours that have had a group reward
        self._scene_tags: set[str] = set()
        lessons = (lesson for parameter in parameters.values() for lesson in parameter.curriculum)
        all_criteria = filter(None, (lesson.completion_criteria for lesson in lessons))
        # The longest `min_lesson_length` wins.
        for criteria in sorted(all_criteria, key=lambda each: each.min_lesson_length):
            name = criteria.behavior
            length = max(1, criteria.min_lesson_length)
            capacity = max(length, MAX_RECENT_EPISODES)
            self._lengths[name, None] = length
            self._episodes[name] = deque(start.episodes.get(name, ()), capacity)
            if tag := criteria.tag:
                self._lengths[name, tag] = length
                earlier = start.stats.get(name, {}).get(tag, ())
                self._stats.setdefault(name, {})[tag] = deque(earlier, capacity)

    def state(self) -> CurriculumState:
        episodes = {name: self._recent_episodes(name) for name in self._episodes}
        stats = {
            name: {tag: self._recent_stats(name, tag) for tag in tags}
            for name, tags in self._stats.items()
        }
        smoothed = dict(self._smoothed)
        return CurriculumState(
            self._settings, self.lessons, self.overrides, episodes, smoothed, stats, self.weights
        )

    @property
    def weights(self) -> Mapping[str, float]:
        """The value of each steered parameter."""
        return self._weights[-1][1]

    @property
    def task(self) -> dict[str, tuple[float, ...]]:
        """The values of the parameters that are not steered."""
        parameters = self.current.parameters.items()
        return {name: each.values for name, each in parameters if name not in self.weights}

    def weight(self, name: str, serial: float = math.inf) -> float:
        """Return a steered parameter's value in the `Lesson` of some serial, by default now."""
        earlier = (weights for first, weights in reversed(self._weights) if first <= serial)
        return next(earlier, self._weights[0][1])[name]

    def set_weight(self, name: str, weight: float) -> None:
        self._record_weight(name, weight)
        self.current = Lesson(self.current.serial + 1, self._samplers(), self.current.reset_serial)
        self._broadcast()

    def log_changes_since(self, stored: CurriculumState) -> None:
        if changes := "; ".join(list_changes(stored.settings, self._settings)):
            log.info("Changed in the environment parameters: %s.", changes)
        for name, value in self.overrides.items():
            log.info("Parameter %r is still set to %g.", name, value)

    def is_current(self, serial: int) -> bool:
        """Whether the `Lesson` with this serial belongs to the current lessons."""
        return self._first_serial <= serial <= self.current.serial

    def describe(self) -> dict[str, LessonStats]:
        described = {}
        for name, number in self.lessons.items():
            lesson = self._parameters[name].curriculum[number]
            described[name] = LessonStats(lesson.name, lesson.value.describe())
        return described

    def waiting_for(self, behavior: str) -> list[str]:
        """List the parameters whose next lesson waits for this behaviour."""
        return [name for name, criteria in self._open_criteria() if criteria.behavior == behavior]

    def unreported_stats(self, behavior: str) -> dict[str, str]:
        """Return, by parameter, each stat that the lesson waits for and has not yet received."""
        unreported = {}
        for name, criteria in self._open_criteria():
            stat = criteria.stat
            if criteria.behavior == behavior and stat and not self._stats[behavior][stat]:
                unreported[name] = stat
        return unreported

    def observe(
        self, behavior: str, episodes: Sequence[Episode], progress: float, agents: int = 0
    ) -> None:
        """Record episodes and the fraction of `max_steps`, and advance the lessons.

        Args:
            episodes: Whole cohorts, in the order in which they began.
            agents: How many agents the behaviour has. A lesson needs at least as many episodes.
        """
        if behavior not in self._episodes:
            return
        self._agents[behavior] = min(agents, MAX_RECENT_EPISODES)
        # An episode from an earlier lesson says nothing about the current lesson.
        current = [each for each in episodes if self.is_current(each.lesson)]
        if current:
            self._episodes[behavior].extend(each._replace(stats=()) for each in current)
            if any(each.group_reward is not None for each in current):
                self._have_groups.add(behavior)
            self._advance(behavior, lambda criteria: criteria.measure == "reward")
            if behavior in self._stats:
                stats = [stat for episode in current for stat in episode_stats(episode)]
                self.observe_scene_stats(behavior, stats, current[0].lesson)
        self._advance(behavior, lambda criteria: criteria.measure == "progress", progress)

    def note_endings(self, behavior: str) -> None:
        """Note that a behaviour's episodes end, so its first stats come from the shortest ones."""
        self._have_endings.add(behavior)

    def observe_scene_stats(self, behavior: str, stats: Sequence[PlayerStat], lesson: int) -> None:
        """As `observe_stats`, for values that come from many agents at once."""
        watched = self._stats.get(behavior, {})
        if not (watched and self.is_current(lesson)):
            return
        tags = set()
        for tag, value, _ in stats:
            if tag in watched and math.isfinite(value):
                watched[tag].append(value)
                tags.add(tag)
        self._scene_tags |= tags
        # Until the lesson's first episodes have all ended, the values come from short episodes.
        if tags and (self._episodes[behavior] or behavior not in self._have_endings):
            self._advance(behavior, lambda criteria: criteria.tag in tags)

    def observe_stats(self, behavior: str, stats: Iterable[PlayerStat], lesson: int) -> None:
        """Record statistics from the lesson with the given serial, and advance the lessons."""
        watched = self._stats.get(behavior, {})
        for tag, value, _ in stats:
            if tag in watched and self.is_current(lesson) and math.isfinite(value):
                watched[tag].append(value)
                self._advance(behavior, partial(_watches, tag))

    def warn_of_absent_behaviors(self, connected: Collection[str]) -> None:
        """Warn once of each behaviour that a lesson waits for and that no player has announced."""
        absent = self._episodes.keys() - connected - self._reported_absent
        self._reported_absent |= absent
        for name in sorted(absent):
            nearest = nearest_name(name, connected)
            listed = ", ".join(map(repr, connected))
            log.warning(
                "A lesson waits for the behavior %r, and cannot end until an agent has that "
                "Behavior Name. %s",
                name,
                f"Did you mean {nearest!r}?" if nearest else f"So far the scene has {listed}.",
            )

    def set_parameter(self, name: str, value: float) -> None:
        """Override any parameter, or raise `CorralError` if Unity could not read it."""
        check_parameter(name, value)
        self.overrides = {**self.overrides, name: value}
        if name in self.weights:  # Steering goes on from here once the value is unset.
            self._record_weight(name, max(0.0, value))
        log.info("Parameter %r is now set to %g.", name, value)
        self._start_new_serial(resets=False)

    def unset_parameter(self, name: str) -> None:
        self._drop_overrides([name])
        log.info("Parameter %r is no longer set by hand.", name)
        self._start_new_serial(resets=False)

    def _drop_overrides(self, names: Collection[str]) -> None:
        self.overrides = {name: each for name, each in self.overrides.items() if name not in names}

    def _open_criteria(self) -> Iterator[tuple[str, CompletionCriteria]]:
        for name, number in self.lessons.items():
            curriculum = self._parameters[name].curriculum
            criteria = curriculum[number].completion_criteria
            if criteria and number < len(curriculum) - 1:
                yield name, criteria

    def _recent_episodes(self, behavior: str) -> list[Episode]:
        length = max(self._lengths[behavior, None], self._agents.get(behavior, 0))
        newest_first = reversed(self._episodes[behavior])
        recent = list(islice(newest_first, length))
        if behavior in self._have_groups and all(each.group_reward is None for each in recent):
            # The mean needs a group's reward, so add the newest older episode that has one.
            with_group_reward = (each for each in newest_first if each.group_reward is not None)
            recent += islice(with_group_reward, 1)
        return recent[::-1]

    def _recent_stats(self, behavior: str, tag: str) -> list[float]:
        agents = self._agents.get(behavior, 0) if tag in self._scene_tags else 0
        length = max(self._lengths[behavior, tag], agents)
        newest_first = list(islice(reversed(self._stats[behavior][tag]), length))
        return newest_first[::-1]

    def _measure(self, criteria: CompletionCriteria, progress: float) -> float | None:
        """Return the figure to compare with the threshold, or None if it is too early."""
        behavior = criteria.behavior
        if tag := criteria.tag:
            if len(self._stats[behavior][tag]) < criteria.min_lesson_length:
                return None
            values = self._recent_stats(behavior, tag)
            return values[-1] if criteria.measure == "elo" else fmean(values)
        count = len(self._episodes[behavior])
        if count < criteria.min_lesson_length:
            return None
        if criteria.measure == "progress":
            return progress
        if count < self._agents[behavior]:
            return None
        return mean_return(self._recent_episodes(behavior))

    def _is_met(self, name: str, criteria: CompletionCriteria, progress: float) -> bool:
        value = self._measure(criteria, progress)
        if value is None:
            return False
        if criteria.measure == "reward" and criteria.signal_smoothing and not criteria.below:
            value = _SMOOTHING * self._smoothed.get(name, value) + (1 - _SMOOTHING) * value
            self._smoothed[name] = value
        return value < criteria.threshold if criteria.below else value > criteria.threshold

    def _advance(
        self,
        behavior: str,
        is_affected: Callable[[CompletionCriteria], bool],
        progress: float = 0.0,
    ) -> None:
        completed = {
            name: criteria
            for name, criteria in self._open_criteria()
            if criteria.behavior == behavior
            and is_affected(criteria)
            and self._is_met(name, criteria, progress)
        }
        if not completed:
            return
        advanced = {name: self.lessons[name] + 1 for name in completed}
        self.lessons = {**self.lessons, **advanced}
        for episodes in self._episodes.values():
            episodes.clear()
        for by_tag in self._stats.values():
            for values in by_tag.values():
                values.clear()
        self._smoothed.clear()
        for name in completed:
            lesson = self._parameters[name].curriculum[self.lessons[name]]
            log.info("Parameter %r is now in lesson %r.", name, lesson.name)
        self._drop_overrides(completed)
        self._first_serial = self.current.serial + 1
        self._start_new_serial(
            resets=any(criteria.require_reset for criteria in completed.values())
        )

    def _start_new_serial(self, *, resets: bool) -> None:
        serial = self.current.serial + 1
        self.task_serial = serial
        reset_serial = serial if resets else self.current.reset_serial
        self.current = Lesson(serial, self._samplers(), reset_serial)
        self._broadcast()

    def _broadcast(self) -> None:
        if self._workers is not None:
            self._workers.broadcast(LearnerMessage(lesson=self.current))

    def _record_weight(self, name: str, weight: float) -> None:
        """Note a steered parameter's value from the next serial on."""
        self._weights.append((self.current.serial + 1, {**self.weights, name: weight}))

    def _first_weight(self, name: str, start: CurriculumState) -> float:
        if name in start.weights and start.settings.get(name) == self._settings.get(name):
            return start.weights[name]
        configured = self._parameters.get(name)
        return configured.curriculum[0].value.values[0] if configured else 0.0

    def _samplers(self) -> dict[str, Sampler]:
        samplers = {}
        for count, (name, number) in enumerate(self.lessons.items()):
            value = self._parameters[name].curriculum[number].value
            samplers[name] = value.for_unity(self._seed + count)
        for name, constant in {**self.weights, **self.overrides}.items():
            samplers[name] = Sampler("constant", (constant,))
        return samplers


def _find_lesson(parameter: str, settings: ParameterSettings, start: CurriculumState) -> int:
    """Match the lesson by name, since lessons may be inserted or removed before a resume."""
    number = start.lessons.get(parameter, 0)
    names = [each.name for each in settings.curriculum]
    stored = [each["name"] for each in start.settings.get(parameter, {}).get("curriculum", ())]
    same_place = min(number, len(names) - 1)
    if number >= len(stored):
        return same_place
    name = stored[number]
    indices = [index for index, each in enumerate(names) if each == name]
    if indices:
        earlier_namesakes = stored[:number].count(name)  # Names may repeat.
        return indices[min(earlier_namesakes, len(indices) - 1)]
    if len(stored) > 1:
        log.warning(
            "The lesson %r of %r is gone. The run goes on with %r, which has its place.",
            name,
            parameter,
            names[same_place],
        )
    return same_place


def _watches(tag: str, criteria: CompletionCriteria) -> bool:
    return criteria.tag == tag
