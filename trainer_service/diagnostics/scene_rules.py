"""Rules about mistakes in a scene. `docs/how-to/not-learning.md` has an entry for each code."""

import math
from statistics import fmean

import numpy as np

from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.evidence import TRIAL_STEPS, Evidence
from trainer_service.diagnostics.experience import constant_entries

CHANGED_OBSERVATIONS = "changed-observations"
_MAX_LISTED = 5
# Max Step 5000 with a Decision Period of 5 is common, and makes 1,000 decisions.
_LONG_EPISODE = 2500  # decisions
_MAX_HAND_WRITTEN_CHOICES = 16  # A larger branch numbers moves, of which some may never be legal.


def no_reward(evidence: Evidence) -> Finding | None:
    settings = evidence.settings
    steps = evidence.experience.steps
    if evidence.has_reward or steps < 20_000 or not settings.reward_signals.extrinsic:
        return None
    facts = f"No reward has arrived in {steps:,} steps."
    if evidence.imitates:
        return Finding("no-reward", "note", f"{facts} It learns from the demonstrations alone.")
    if evidence.explores and steps < 1_000_000:
        return Finding("no-reward", "note", f"{facts} Its intrinsic reward may yet lead it to one.")
    # Whoever plans a long run expects a hard task, and a reward may wait for an episode's end.
    is_overdue = evidence.episodes and steps >= min(settings.max_steps / 20, 200_000)
    return Finding(
        "no-reward",
        "warning" if is_overdue else "note",
        f"{facts} Check that the Agent calls AddReward or SetReward, and earn one yourself with "
        "Behavior Type set to Heuristic Only. If random play cannot reach the reward, add smaller "
        "rewards on the way, an easier first lesson, demonstrations, or `curiosity: "
        "{strength: 0.02}` under reward_signals.",
    )


def observation_scale(evidence: Evidence) -> Finding | None:
    faults = []
    normalizing_helps = True
    for name, sensor, moments in evidence.experience.named_sensors():
        if sensor.is_8_bit:
            continue
        is_normalized = sensor.is_flat and evidence.settings.network_settings.normalize
        magnitude = moments.magnitude
        width = float((moments.high - moments.low).max())
        if magnitude[worst := int(magnitude.argmax())] > 50 and not is_normalized:
            index = ", ".join(map(str, np.unravel_index(worst, sensor.shape)))
            faults.append(
                f"Index {index} of the sensor {name!r} ranges from {moments.low[worst]:,.0f} to "
                f"{moments.high[worst]:,.0f}."
            )
            normalizing_helps &= sensor.is_flat
        elif 0 < width < 0.005 and evidence.experience.steps >= 10_000:
            faults.append(f"No value of the sensor {name!r} varies by more than {width:.1g}.")
            normalizing_helps = False
    if not faults:
        return None
    cure = "Scale the values where the Agent observes them. `normalize` cannot do it for you."
    if normalizing_helps:
        cure = (
            "Start a new run with `normalize: true` under network_settings, or divide the values "
            "by their largest size in CollectObservations."
        )
    facts = " ".join(faults[:_MAX_LISTED])
    return Finding("observation-scale", "warning", f"{facts} A network needs about ±1. {cure}")


def constant_observation(evidence: Evidence) -> Finding | None:
    steps = evidence.experience.steps
    warnings: list[str] = []
    notes: list[str] = []
    for name, sensor, moments in evidence.experience.named_sensors():
        if steps < (2000 if sensor.is_image else 10_000):
            continue
        is_constant = constant_entries(sensor, moments)
        # Unity gives this name to what CollectObservations adds. A ray sensor may have any name.
        is_collected = "VectorSensor" in name
        if is_constant.all():
            cure = "Check what CollectObservations or its component reads, or remove it."
            if sensor.is_image:
                cure = (
                    "A camera sees nothing under --no-graphics: drop that flag, and with no "
                    "display use xvfb-run. Or check its Camera, or a grid's Detectable Tags."
                )
            elif sensor.is_buffer:
                cure = "Call AppendObservation on its Buffer Sensor in CollectObservations."
            elif not is_collected:
                cure += " A ray sensor must hit something: check its Ray Layer Mask and Ray Length."
            # Beside other sensors, any but a camera may only show what a lesson adds.
            has_lessons = evidence.open_lessons or evidence.has_passed_lesson
            is_camera = sensor.is_image and "grid" not in name.lower()
            may_change_later = sensor.is_goal or (has_lessons and not is_camera)
            is_expected = may_change_later and len(evidence.experience.sensors) > 1
            text = f"The sensor {name!r} has not changed in {steps:,} steps. {cure}"
            (notes if is_expected else warnings).append(text)
        elif sensor.is_flat and len(indices := np.flatnonzero(is_constant)):
            listed = ", ".join(map(str, indices[:_MAX_LISTED].tolist()))
            cure = "If they never do, they can be removed."
            if not is_collected:
                cure = (
                    "In a ray sensor that is usual, unless a tag is never hit: check its "
                    "Detectable Tags."
                )
            notes.append(
                f"{len(indices)} of the {len(is_constant)} values of the sensor {name!r} have not "
                f"changed yet, such as at index {listed}. {cure}"
            )
    if not (texts := warnings or notes):
        return None
    severity = "warning" if warnings else "note"
    return Finding("constant-observation", severity, " ".join(texts[:_MAX_LISTED]))


def masked_choice(evidence: Evidence) -> Finding | None:
    steps = evidence.experience.steps
    if steps < 20_000:
        return None
    is_overdue = steps >= max(TRIAL_STEPS, min(evidence.settings.max_steps / 4, 1_000_000))
    warnings: list[str] = []
    notes: list[str] = []
    for branch, is_masked in enumerate(evidence.experience.always_masked):
        if not len(masked := np.flatnonzero(is_masked)):
            continue
        listed = ", ".join(map(str, masked[:_MAX_LISTED].tolist()))
        text = f"Choice {listed} of branch {branch} has"
        if len(masked) > 1:
            text = f"{len(masked)} choices of branch {branch}, such as {listed}, have"
        leaves_no_choice = len(masked) >= len(is_masked) - 1
        # Better play may yet unlock a choice, and so may a later lesson.
        is_suspect = leaves_no_choice or (
            is_overdue and len(is_masked) <= _MAX_HAND_WRITTEN_CHOICES
        )
        texts = warnings if is_suspect and not evidence.open_lessons else notes
        texts.append(f"{text} been masked in all {steps:,} steps.")
    if not (texts := warnings or notes):
        return None
    return Finding(
        "masked-choice",
        "warning" if warnings else "note",
        f"{' '.join(texts[:_MAX_LISTED])} The agent cannot learn what it may never try. Check the "
        "condition in WriteDiscreteActionMask: SetActionEnabled takes true to allow a choice, and "
        "false to mask it.",
    )


def reward_scale(evidence: Evidence) -> Finding | None:
    settings = evidence.settings
    reward = evidence.experience.reward
    episodes = evidence.episodes
    signal = settings.reward_signals.extrinsic
    if not (signal and signal.strength) or settings.hyperparameters.normalize_returns:
        return None
    length = fmean(episode.decisions for episode in episodes) if episodes else math.inf
    horizon = min(length, 1 / max(1 - signal.gamma, 1e-3))  # in steps
    size = math.sqrt((horizon * reward.mean[0]) ** 2 + horizon * reward.variance[0])
    strength = abs(signal.strength)
    totals = (abs(each.reward) + abs(each.group_reward or 0) for each in episodes)
    # A sparse task is not small, and neither is a penalty for each step that adds up.
    largest = max(-reward.low[0], reward.high[0], *totals)
    is_settled = evidence.experience.steps >= 10_000 and episodes and not evidence.imitates
    if strength * size > 1000:
        exponent = round(math.log10(size))
        facts = f"Returns are about {strength * size:,.0f} in size, too large for the critic"
    elif is_settled and size > 0 and strength * largest < 0.01:
        exponent = math.floor(math.log10(largest))
        facts = f"No return exceeds {strength * largest:.1g}, which the critic's own noise drowns"
    else:
        return None
    advised = np.format_float_positional(10.0**-exponent, 20, trim="-")
    return Finding(
        "reward-scale",
        "warning",
        f"{facts}. Rewards range from {reward.low[0]:.3g} to {reward.high[0]:.3g}. Start a new run "
        f"with `strength: {advised}` under reward_signals.extrinsic, or scale what AddReward gets "
        "so that an episode earns about ±1.",
    )


def endless_episodes(evidence: Evidence) -> Finding | None:
    return _no_endings(evidence) or _rare_endings(evidence)


def _no_endings(evidence: Evidence) -> Finding | None:
    steps = evidence.steps_without_episode
    decisions = steps // max(1, evidence.experience.agents)
    longest = max((episode.decisions for episode in evidence.episodes), default=0)
    is_late = not evidence.episodes and _is_most_of_the_run(evidence, steps)
    if not (is_late or decisions > max(_LONG_EPISODE, 5 * longest)):
        return None
    facts = f"No episode has ended in {steps:,} steps, or {decisions:,} decisions for each agent."
    return Finding("endless-episodes", "warning", f"{facts} {_advise_on_endings(evidence)}")


def _rare_endings(evidence: Evidence) -> Finding | None:
    """Without a Max Step, an episode may still end now and then by luck."""
    outcomes = evidence.experience.outcomes
    agents = max(1, evidence.experience.agents)
    steps = int(outcomes.steps)
    ended = int(outcomes.terminated)
    if outcomes.truncated or not ended:
        return None
    decisions = steps // (ended + agents)  # The running episodes will be longer yet.
    is_late = ended < agents / 4 and _is_most_of_the_run(evidence, steps)
    if not (is_late or decisions > _LONG_EPISODE):
        return None
    return Finding(
        "endless-episodes",
        "warning" if ended < max(5, agents) else "note",
        f"Only {ended:,} episode(s) of {agents:,} agent(s) have ended in {steps:,} steps, and none "
        f"by Max Step. {_advise_on_endings(evidence)}",
    )


def _is_most_of_the_run(evidence: Evidence, steps: int) -> bool:
    return steps >= max(20_000, 0.8 * evidence.settings.max_steps)


def _advise_on_endings(evidence: Evidence) -> str:
    return (
        f"The reward per step is {evidence.experience.reward.mean[0]:.3g}. Without episodes there "
        "is no mean reward or best model, and a stuck agent stays stuck. Set Max Step in the "
        "Agent's Inspector, or call EndEpisode. If episodes are just that long, raise max_steps."
    )


def changed_observations(evidence: Evidence) -> Finding | None:
    changes = evidence.changed_observations
    return report_changed_observations(changes) if changes else None


def report_changed_observations(changes: str) -> Finding:
    return Finding(
        CHANGED_OBSERVATIONS,
        "warning",
        f"The observations are unlike any that it has learned from. {changes} If you did not mean "
        "that, stop and mend the scene. If you did, it has to learn them anew.",
    )


def no_winner(evidence: Evidence) -> Finding | None:
    if (games := evidence.games_without_winner) < 100:
        return None
    # Untrained players often run out of time, so a long run is given longer.
    is_overdue = evidence.experience.steps >= min(evidence.settings.max_steps / 10, 500_000)
    return Finding(
        "no-winner",
        "warning" if is_overdue else "note",
        f"Hardly any of {games:,} games has had a winner that corral can tell, so the ELO means "
        "nothing and no best model is chosen by it. End the episodes of all teams in the same "
        "step, with EndEpisode or EndGroupEpisode, and pay the winner more than the others.",
    )
