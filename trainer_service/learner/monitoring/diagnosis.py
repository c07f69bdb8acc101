"""Gathering one behaviour's evidence during a run, and keeping its findings current."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import BaseModel

from trainer_service.config.behavior import BehaviorSettings
from trainer_service.core.arrays import Array
from trainer_service.core.fragment import Fragment
from trainer_service.core.protocol import Episode, PlayerStat
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.stats.run_stats import BranchStats, Finding
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.action_effect import ActionEffectProbe
from trainer_service.diagnostics.evidence import (
    RECENT_PROBES,
    RECENT_UPDATES,
    Evidence,
    LimitEvidence,
    PolicyProbe,
    add_probes,
)
from trainer_service.diagnostics.experience import Experience, measure_experience
from trainer_service.diagnostics.findings import FindingLog, diagnose
from trainer_service.diagnostics.frames import sample_frames
from trainer_service.diagnostics.observation_profile import ObservationProfile, PlayWatch
from trainer_service.diagnostics.progress import ProgressTracker
from trainer_service.diagnostics.scene_rules import report_changed_observations
from trainer_service.diagnostics.weak_start import SourceScore, StartWatch
from trainer_service.learner.context import RunContext
from trainer_service.restore.start import BehaviorStart
from trainer_service.stats.tensorboard import SummaryDetails

_FRAMES_INTERVAL_S = 60.0  # Pictures would otherwise make up most of the event files.


class _Record(BaseModel):
    """The evidence that a checkpoint stores as JSON. `Evidence` explains the fields.

    Attributes:
        parameters: The values of the environment parameters in which `progress` was made.
        has_dropped_experience: Whether the experience lacks steps from before a change of scene.
    """

    progress: ProgressTracker
    parameters: dict[str, tuple[float, ...]]
    began_untrained: bool
    last_episode_step: int
    updates: list[dict[str, float]] = []
    probes: list[PolicyProbe] = []
    findings: list[Finding] = []
    is_too_early: bool = True
    start: StartWatch = StartWatch()
    has_dropped_experience: bool = False


class Diagnosis:
    """Only reads the run, and has random numbers of its own, so it cannot change training.

    Attributes:
        watch: Compares the start of each Play with what was learned.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        run: RunContext,
        start: BehaviorStart,
        step: int,
        source_score: SourceScore | None = None,
    ) -> None:
        self._spec = spec
        self._run = run
        self._best_model = run.folder.model(spec.name, best=True).name
        self._rng = np.random.default_rng(0)
        self._probe = ActionEffectProbe(spec, self._rng)
        self._frames: dict[str, Array] = {}
        self._frames_due_s = -math.inf
        self._lesson = run.curriculum.task_serial

        resumed = None if run.options.inference else start.resumed
        arrays = resumed.evidence if resumed else {}
        self._experience = Experience.from_arrays(spec, arrays)
        profile = ObservationProfile.from_arrays(spec, arrays)
        estimate = ObservationProfile()
        if resumed is None:
            profile = run.start.observed.get(spec.name, profile)
        elif not profile.steps:
            estimate = ObservationProfile.from_normalizer(spec, resumed.tensors)
        self.watch = PlayWatch(spec, profile, estimate)
        if resumed and resumed.metadata.evidence:
            self._record = _Record.model_validate(resumed.metadata.evidence)
        else:
            self._record = _Record(
                progress=ProgressTracker(step),
                parameters=self._run.curriculum.task,
                began_untrained=start.source is None,
                last_episode_step=step,
                start=StartWatch(source_score),
            )
        self._findings = FindingLog(spec.name, self._record.findings)
        self._observed_parameters = self._record.parameters
        if self._record.parameters != self._run.curriculum.task:
            self.restart_progress(step)

    @property
    def progress(self) -> ProgressTracker:
        return self._record.progress

    @property
    def reward_interval(self) -> float:
        """The mean number of an agent's decisions between rewards, or 0 while that is unknown."""
        return self._experience.feedback_interval if self._experience else 0.0

    @property
    def reward_size(self) -> float:
        """The root mean square of the latest steps' rewards, or 0 while that is unknown."""
        return float(self._experience.reward.magnitude[0]) if self._experience else 0.0

    def observe(self, fragment: Fragment, step: int) -> Finding | None:
        """Take in a fragment as it arrives, and return any finding of a changed scene, unlogged."""
        parameters = self._run.curriculum.task
        if parameters != self._observed_parameters:
            self._observed_parameters = parameters
            self.watch.is_watching = False  # A parameter may rightly change what is observed.
        if not self.watch.observe(fragment):
            return None
        # What was measured of the earlier scene says nothing about the changed scene.
        self.restart_progress(step)
        self._experience = None
        self._record.has_dropped_experience = True
        finding = report_changed_observations(self.watch.changes)
        self._findings.replace_quietly(finding)
        self._run.status_stale.set()
        return finding

    def record_episodes(self, episodes: Sequence[Episode], step: int, *, any_ended: bool) -> None:
        """Record a delivery: the episodes that now count, and whether any has just ended."""
        if self._run.curriculum.task_serial != self._lesson:
            self.restart_progress(step)
        if any_ended:
            self._record.last_episode_step = step
        current = [each for each in episodes if each.lesson >= self._lesson]
        if not current:
            return
        self._record.progress.add(current, step)
        self._record.start.add(current, self._record.parameters)
        weak_start = self._record.start.finding
        if weak_start and weak_start not in self._findings.current:
            self._set_findings([weak_start, *self._findings.current])

    def record_update(self, stats: Sequence[PlayerStat], probe: PolicyProbe | None) -> None:
        if probe:
            self._record.probes = [*self._record.probes, probe][-RECENT_PROBES:]
        by_tag = defaultdict(list)
        for tag, value, _ in stats:
            by_tag[tag].append(value)
        means = {tag: fmean(values) for tag, values in by_tag.items()}
        self._record.updates = [*self._record.updates, means][-RECENT_UPDATES:]

    def examine(
        self,
        trajectories: Trajectories,
        settings: BehaviorSettings,
        step: int,
        episodes: Collection[Episode],
        limits: Sequence[LimitEvidence],
    ) -> None:
        """Measure an update's steps and apply the rules, before the update, which may fail."""
        run = self._run
        name = self._spec.name
        record = self._record
        experience = measure_experience(
            self._spec, trajectories, self._experience, self._rng, squashed=settings.policy.squashed
        )
        self._experience = experience
        self._probe.add(trajectories)
        if not self._frames and time.monotonic() >= self._frames_due_s:
            self._frames = sample_frames(experience, trajectories)
            self._frames_due_s = time.monotonic() + _FRAMES_INTERVAL_S
        summary = run.history.newest.get(name)
        league = run.league
        pool = league.self_play_pool(name)
        evidence = Evidence(
            settings=settings,
            experience=experience,
            episodes=episodes,
            steps_without_episode=step - record.last_episode_step,
            lesson_steps=step - record.progress.first_step,
            progress=record.progress.progress,
            last_improvement=record.progress.last_improvement,
            began_untrained=record.began_untrained,
            actions_have_effect=self._probe.has_effect,
            updates=record.updates,
            has_passed_lesson=any(run.curriculum.lessons.values()),
            open_lessons=run.curriculum.waiting_for(name),
            unreported_stats=run.curriculum.unreported_stats(name),
            known_tags=summary.scalars if summary else (),
            best_model=self._best_model,
            changed_observations=self.watch.changes,
            weak_start=record.start.finding,
            games_without_winner=pool.games if pool and not pool.has_winners else 0,
            cycle=league.results.cycle(name, league.rivals(name), step) if pool else None,
            limits=limits,
            probe=add_probes(record.probes) if len(record.probes) == RECENT_PROBES else None,
        )
        record.is_too_early = evidence.is_too_early
        self._set_findings(diagnose(evidence))

    def restart_progress(self, step: int) -> None:
        """Judge the return afresh, since earlier returns no longer compare."""
        self._lesson = self._run.curriculum.task_serial
        self._record.progress = ProgressTracker(step)
        self._record.start.stop()
        self._record.parameters = self._run.curriculum.task
        if self._experience is not None:
            self._record.began_untrained = False

    def take_details(self) -> SummaryDetails:
        frames = self._frames
        self._frames = {}
        return SummaryDetails(self._experience.scalars() if self._experience else {}, frames)

    def state(self) -> tuple[Mapping[str, Any], Mapping[str, Array]]:
        """Return the evidence for a checkpoint: its plain data, and its arrays."""
        self._record.findings = self._findings.current
        arrays = self._experience.to_arrays() if self._experience else {}
        return self._record.model_dump(mode="json"), arrays | self.watch.profile.to_arrays()

    def stats(self) -> dict[str, Any]:
        """Return the fields of `BehaviorStats` that are known here."""
        fields = {"findings": self._findings.current, "is_too_early": self._record.is_too_early}
        experience = self._experience
        if experience is None:
            return fields
        latest = self._record.updates[-1] if self._record.updates else {}
        statistics = {tag: value for tag, value in latest.items() if not tag.startswith("Losses/")}
        return fields | {
            "statistics": statistics,
            "sensors": experience.sensor_table,
            "actions": experience.action_table,
            "branches": self._branch_table(experience),
        }

    def _set_findings(self, findings: list[Finding]) -> None:
        has_changed = self._findings.update(findings)
        if has_changed:
            self._run.status_stale.set()

    def _branch_table(self, experience: Experience) -> list[BranchStats]:
        if not self._record.probes:
            return experience.branch_table
        probe = add_probes(self._record.probes)
        shares = [count / probe.steps for count in probe.likeliest]
        starts = accumulate(self._spec.actions.branch_sizes, initial=0)
        return [
            replace(branch, likeliest=shares[start : start + len(branch.taken)])
            for branch, start in zip(experience.branch_table, starts, strict=False)
        ]
