"""Applying the rules, and telling the user what has changed."""

import logging
from collections.abc import Callable, Iterable

from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics import learning_rules, play_rules, scene_rules
from trainer_service.diagnostics.evidence import Evidence

log = logging.getLogger(__name__)

# Causes come before their symptoms.
RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    scene_rules.changed_observations,
    lambda evidence: evidence.weak_start,
    scene_rules.no_reward,
    scene_rules.observation_scale,
    scene_rules.constant_observation,
    scene_rules.masked_choice,
    scene_rules.reward_scale,
    scene_rules.endless_episodes,
    scene_rules.no_winner,
    learning_rules.going_in_circles,
    play_rules.ignored_parameter,
    play_rules.unmet_limit,
    learning_rules.distant_rewards,
    learning_rules.large_updates,
    learning_rules.policy_lag,
    learning_rules.intrinsic_reward,
    learning_rules.stalled_lesson,
    learning_rules.no_progress,
    learning_rules.collapse,
    learning_rules.plateau,
    play_rules.lost_choice,
    play_rules.ignored_goal,
)
# Beside a fault of scale, the advice for these symptoms would mislead.
_SCALE_FAULTS = {"observation-scale", "reward-scale"}
_SYMPTOMS_OF_SCALE = {"large-updates", "no-progress"}


def diagnose(evidence: Evidence) -> list[Finding]:
    """Return the findings that hold, warnings first."""
    results = [rule(evidence) for rule in RULES]
    findings = [finding for finding in results if finding is not None]
    if any(finding.code in _SCALE_FAULTS for finding in findings):
        findings = [finding for finding in findings if finding.code not in _SYMPTOMS_OF_SCALE]
    return sorted(findings, key=lambda finding: finding.severity != "warning")


def log_finding(behavior: str, finding: Finding) -> None:
    level = logging.WARNING if finding.severity == "warning" else logging.INFO
    log.log(level, "%s [%s] %s", behavior, finding.code, finding.message)


class FindingLog:
    """Logs each finding when it first appears, and each warning when it first stops applying.

    Attributes:
        current: The findings that hold, with the latest figures in their messages.
    """

    def __init__(self, behavior: str, stored: Iterable[Finding] = ()) -> None:
        self._behavior = behavior
        self.current = list(stored)
        self._shown: set[tuple[str, str]] = set()
        self._withdrawn: set[str] = set()

    def replace_quietly(self, finding: Finding) -> None:
        """Replace all findings with this one, and leave the logging to the caller."""
        self.current = [finding]
        self._shown.add((finding.code, finding.severity))

    def update(self, findings: list[Finding]) -> bool:
        """Replace the findings, and return whether any has come or gone."""
        before = {(finding.code, finding.severity) for finding in self.current}
        now = {(finding.code, finding.severity) for finding in findings}
        for finding in findings:
            if (finding.code, finding.severity) not in self._shown:
                log_finding(self._behavior, finding)
        for code, severity in sorted(before - now):
            if severity == "warning" and code not in self._withdrawn:
                self._withdrawn.add(code)
                log.info("%s [%s] This warning no longer applies.", self._behavior, code)
        self.current = findings
        self._shown |= now
        return before != now
