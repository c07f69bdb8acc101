"""Gathering one behaviour's evidence during a run, and keeping its findings current."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.protocol import Episode, PlayerStat
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.action_effect import ActionEffectProbe
from trainer_service.diagnostics.evidence import RECENT_UPDATES, Evidence
from trainer_service.diagnostics.experience import Experience, measure_experience
from trainer_service.diagnostics.findings import FindingLog, diagnose
from trainer_service.diagnostics.frames import sample_frames
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.learner.context import RunContext
from trainer_service.stats.tensorboard import SummaryDetails

_FRAMES_INTERVAL_S = 60.0  # Pictures would otherwise make up most of the event files.


class Diagnosis:
    """Only reads the run, and has random numbers of its own, so it cannot change training."""

    def __init__(
        self, spec: BehaviorSpec, run: RunContext, step: int, best_model: str, *, is_untrained: bool
    ) -> None:
        self._spec, self._run, self._best_model = spec, run, best_model
        self._rng, self._findings = np.random.default_rng(0), FindingLog(spec.name)
        self._experience: Experience | None = None
        self._probe = ActionEffectProbe(spec, self._rng)
        self._lesson, self._tracker = run.curriculum.current.serial, ProgressTracker(step)
        self._began_untrained, self._last_episode_step = is_untrained, step
        self._updates = deque[Mapping[str, float]](maxlen=RECENT_UPDATES)
        self._frames, self._frames_due_s = dict[str, Array](), -math.inf

    def record_episodes(self, episodes: Sequence[Episode], step: int) -> None:
        if (lesson := self._run.curriculum.current.serial) != self._lesson:
            self._lesson, self._tracker = lesson, ProgressTracker(step)
            self._began_untrained &= self._experience is None
        if episodes:
            self._last_episode_step = step
            agents = self._experience.agents if self._experience else math.inf
            self._tracker.add([each for each in episodes if each.lesson == lesson], step, agents)

    def record_update(self, stats: Sequence[PlayerStat]) -> None:
        by_tag = defaultdict(list)
        for tag, value, _ in stats:
            by_tag[tag].append(value)
        self._updates.append({tag: fmean(values) for tag, values in by_tag.items()})

    def examine(
        self,
        trajectories: Trajectories,
        settings: BehaviorSettings,
        step: int,
        episodes: Collection[Episode],
    ) -> None:
        """Measure an update's steps and apply the rules. Do so first, in case the update fails."""
        run, name = self._run, self._spec.name
        self._experience = experience = measure_experience(
            self._spec, trajectories, self._experience, self._rng, squashed=settings.policy.squashed
        )
        self._probe.add(trajectories)
        if not self._frames and time.monotonic() >= self._frames_due_s:
            self._frames = sample_frames(experience, trajectories)
            self._frames_due_s = time.monotonic() + _FRAMES_INTERVAL_S
        summary = run.history.newest.get(name)
        evidence = Evidence(
            settings=settings,
            experience=experience,
            episodes=episodes,
            steps_without_episode=step - self._last_episode_step,
            lesson_steps=step - self._tracker.first_step,
            progress=self._tracker.progress,
            began_untrained=self._began_untrained,
            actions_have_effect=self._probe.has_effect,
            updates=self._updates,
            has_passed_lesson=any(run.curriculum.lessons.values()),
            open_lessons=run.curriculum.waiting_for(name),
            unreported_stats=run.curriculum.unreported_stats(name),
            known_tags=summary.scalars if summary else (),
            best_model=self._best_model,
        )
        run.is_status_stale |= self._findings.update(diagnose(evidence))

    def take_details(self) -> SummaryDetails:
        frames, self._frames = self._frames, {}
        return SummaryDetails(self._experience.scalars() if self._experience else {}, frames)

    def stats(self) -> dict[str, Any]:
        """Return the fields of `BehaviorStats` that are known here."""
        if (experience := self._experience) is None:
            return {}
        latest = self._updates[-1] if self._updates else {}
        return {
            "findings": self._findings.current,
            "statistics": {t: v for t, v in latest.items() if not t.startswith("Losses/")},
            "sensors": experience.sensor_table,
            "actions": experience.action_table,
            "branches": experience.branch_table,
        }
