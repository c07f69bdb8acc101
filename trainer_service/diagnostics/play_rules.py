"""Rules about whether the agent plays as its designer asks, whatever its return.

`docs/reference/findings.md` states each rule, and `docs/how-to/shaping.md` gives its remedy.
"""

from collections.abc import Mapping

from trainer_service.config.base import nearest_name
from trainer_service.core.scoring.limits import Limit
from trainer_service.core.scoring.score import mean_stats
from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.evidence import TRIAL_STEPS, Evidence

_LATE_SHARE = 0.8  # of max_steps
_MIN_ALLOWED_STEPS = 50
_MIN_SAMPLED_SHARE = 0.1  # A choice that is rarer than this may be only exploration.
_MAX_KEPT_SHARE = 0.1
_MIN_GOAL_SHARE = 0.1


def ignored_parameter(evidence: Evidence) -> Finding | None:
    """Report a steered parameter that has grown a thousandfold without showing in the rewards."""
    for each in evidence.limits:
        if each.has_given_up and not each.changes_reward:
            return Finding(
                "ignored-parameter",
                "warning",
                f"{each.limit.by!r} has risen to {each.weight:.3g} to bring {each.limit.stat} "
                "within its limit, but the rewards have not changed. Check that the scene reads a "
                "parameter of this name in every episode, and multiplies a reward by it.",
            )
    return None


def unmet_limit(evidence: Evidence) -> Finding | None:
    """Report a limit that steering cannot meet, or that is still broken late in the run."""
    stats = mean_stats(evidence.episodes)
    is_late = evidence.experience.steps >= _LATE_SHARE * evidence.settings.max_steps
    # Episodes from before a resume belong to no lesson, and may be from before the limit too.
    has_played = any(episode.lesson >= 0 for episode in evidence.episodes)
    for limit, weight, has_given_up, changes_reward in evidence.limits:
        if not (has_played and limit.excess(stats)):
            continue
        if limit.stat not in stats:
            if finding := _unrecorded_stat(limit, stats, evidence, is_late):
                return finding
            continue
        if has_given_up and changes_reward:
            advice = (
                f"{limit.by!r} is at {weight:.3g}, where it outweighs all other rewards, so the "
                "limit seems out of reach. Relax the limit, or check that the parameter weights "
                "what the stat counts."
            )
        elif has_given_up or not is_late:
            continue
        elif limit.by:
            advice = f"{limit.by!r} is at {weight:.3g}. Train for longer, or relax the limit."
        else:
            advice = "Have the scene weight a reward by a parameter, and name that with `by`."
        return Finding("unmet-limit", "warning", f"{limit.describe_breach(stats)} {advice}")
    return None


def _unrecorded_stat(
    limit: Limit, stats: Mapping[str, float], evidence: Evidence, is_late: bool
) -> Finding | None:
    """A stat such as a lap time may come only once the agent succeeds."""
    nearest = nearest_name(limit.stat, stats, cutoff=0.85)
    if not (nearest or is_late or evidence.experience.steps >= TRIAL_STEPS):
        return None
    advice = f"Did you mean {nearest!r}?" if nearest else "Spell the stat as TensorBoard shows it."
    severity = "warning" if nearest or is_late or evidence.has_learned else "note"
    return Finding("unmet-limit", severity, f"{limit.describe_breach(stats)} {advice}")


def lost_choice(evidence: Evidence) -> Finding | None:
    """Report a choice that the agent takes often, but never as its likeliest."""
    probe = evidence.probe
    actions = evidence.experience.spec.actions
    if probe is None or not evidence.has_learned or evidence.experience.steps < TRIAL_STEPS:
        return None
    rows = zip(actions.choice_places, probe.allowed, probe.expected, probe.likeliest, strict=False)
    for (branch, choice), allowed, expected, likeliest in rows:
        is_often_taken = allowed >= _MIN_ALLOWED_STEPS and expected >= _MIN_SAMPLED_SHARE * allowed
        if is_often_taken and likeliest <= _MAX_KEPT_SHARE * expected:
            advice = "If the choice matters, leave Deterministic Inference off"
            if actions.continuous_size:
                advice += ", and steady the continuous actions with --mean-actions"
            return Finding(
                "lost-choice",
                "note",
                f"Choice {choice} of branch {branch} is taken in {expected / allowed:.0%} of the "
                "decisions that allow it, but is hardly ever the likeliest, so deterministic play "
                f"would lose it. {advice}.",
            )
    return None


def ignored_goal(evidence: Evidence) -> Finding | None:
    """Report a goal signal that varies and that barely changes the policy's actions."""
    probe = evidence.probe
    if probe is None or not evidence.has_learned or evidence.experience.steps < TRIAL_STEPS:
        return None
    if probe.goal_effect >= _MIN_GOAL_SHARE * probe.observation_effect:
        return None
    share = probe.goal_effect / probe.observation_effect
    return Finding(
        "ignored-goal",
        "note",
        f"Another goal changes the agent's actions only {share:.0%} as much as other observations "
        "do, so the agent plays much the same for every goal. Make the reward depend on the goal "
        "more strongly.",
    )
