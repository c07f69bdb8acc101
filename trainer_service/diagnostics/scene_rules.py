"""Rules about mistakes in a scene.

`docs/reference/findings.md` states each rule, and `docs/how-to/not-learning.md` gives its remedy.
"""

import math
from statistics import fmean

import numpy as np

from trainer_service.core.arrays import Bools, Ints
from trainer_service.core.specs import ObservationSpec
from trainer_service.core.stats.run_stats import Finding
from trainer_service.diagnostics.evidence import TRIAL_STEPS, Evidence
from trainer_service.diagnostics.experience import constant_entries

CHANGED_OBSERVATIONS = "changed-observations"
_MAX_LISTED = 5  # sensors, indices or choices in one message
_LARGE_OBSERVATION = 50
_TINY_OBSERVATION_RANGE = 0.005
_LARGE_RETURN = 1000
_TINY_RETURN = 0.01
# Max Step 5000 with a Decision Period of 5 is common, and makes 1,000 decisions.
_LONG_EPISODE = 2500  # decisions
_MAX_HAND_WRITTEN_CHOICES = 16  # A larger branch numbers moves, of which some may never be legal.


def no_reward(evidence: Evidence) -> Finding | None:
    """Report a scene that has never given a reward."""
    settings = evidence.settings
    steps = evidence.experience.steps
    if evidence.has_reward or steps < 20_000 or not settings.reward_signals.extrinsic:
        return None
    facts = f"No reward has arrived in {steps:,} steps."
    if evidence.imitates:
        reason = "The agent learns from the demonstrations alone."
        return Finding("no-reward", "note", f"{facts} {reason}")
    if evidence.explores and steps < 1_000_000:
        reason = "The intrinsic reward may yet lead the agent to the scene's reward."
        return Finding("no-reward", "note", f"{facts} {reason}")
    # Whoever plans a long run expects a hard task, and a reward may wait for an episode's end.
    is_overdue = bool(evidence.episodes) and steps >= min(settings.max_steps / 20, 200_000)
    return Finding(
        "no-reward",
        "warning" if is_overdue else "note",
        f"{facts} Check that the Agent calls AddReward or SetReward, and earn a reward yourself "
        "with Behavior Type set to Heuristic Only. If random play cannot reach the reward, add "
        "smaller rewards on the way, an easier first lesson, demonstrations, or `curiosity: "
        "{strength: 0.02}` under reward_signals.",
    )


def observation_scale(evidence: Evidence) -> Finding | None:
    """Report observations that are too large, or vary too little, for a network to learn from."""
    faults = []
    normalizing_helps = True
    for name, sensor, moments in evidence.experience.named_sensors():
        if sensor.is_8_bit:
            continue
        is_normalized = sensor.is_flat and evidence.settings.network_settings.normalize
        worst = int(moments.magnitude.argmax())
        width = float((moments.high - moments.low).max())
        if moments.magnitude[worst] > _LARGE_OBSERVATION and not is_normalized:
            index = ", ".join(map(str, np.unravel_index(worst, sensor.shape)))
            faults.append(
                f"Index {index} of the sensor {name!r} ranges from {moments.low[worst]:,.0f} to "
                f"{moments.high[worst]:,.0f}."
            )
            normalizing_helps &= sensor.is_flat
        elif 0 < width < _TINY_OBSERVATION_RANGE and evidence.experience.steps >= 10_000:
            faults.append(f"No value of the sensor {name!r} varies by more than {width:.1g}.")
            normalizing_helps = False
    if not faults:
        return None
    if normalizing_helps:
        advice = (
            "Start a new run with `normalize: true` under network_settings, or divide the values "
            "by their largest size in CollectObservations."
        )
    else:
        advice = "Scale the values where the Agent observes them. `normalize` cannot do it for you."
    facts = " ".join(faults[:_MAX_LISTED])
    message = f"{facts} A network needs values of about ±1. {advice}"
    return Finding("observation-scale", "warning", message)


def constant_observation(evidence: Evidence) -> Finding | None:
    """Report sensors, or entries of a sensor, that have never changed."""
    steps = evidence.experience.steps
    warnings: list[str] = []
    notes: list[str] = []
    for name, sensor, moments in evidence.experience.named_sensors():
        min_steps = 2000 if sensor.is_image else 10_000
        if steps < min_steps:
            continue
        is_constant = constant_entries(sensor, moments)
        if is_constant.all():
            advice = _advise_on_constant_sensor(name, sensor)
            text = f"The sensor {name!r} has not changed in {steps:,} steps. {advice}"
            if _may_change_later(name, sensor, evidence):
                notes.append(text)
            else:
                warnings.append(text)
        elif sensor.is_flat and is_constant.any():
            notes.append(_describe_constant_entries(name, is_constant))
    texts = warnings or notes
    if not texts:
        return None
    severity = "warning" if warnings else "note"
    return Finding("constant-observation", severity, " ".join(texts[:_MAX_LISTED]))


def _is_from_collect_observations(sensor_name: str) -> bool:
    """Unity gives this name to what CollectObservations adds. A ray sensor may have any name."""
    return "VectorSensor" in sensor_name


def _advise_on_constant_sensor(name: str, sensor: ObservationSpec) -> str:
    if sensor.is_image:
        return (
            "A camera sees nothing under --no-graphics: drop that flag, and use xvfb-run on a "
            "machine with no display. Otherwise check the sensor's Camera, or a grid sensor's "
            "Detectable Tags."
        )
    if sensor.is_buffer:
        return "Call AppendObservation on the Buffer Sensor in CollectObservations."
    advice = "Check what CollectObservations or the sensor's component reads, or remove the sensor."
    if not _is_from_collect_observations(name):
        advice += " A ray sensor must hit something: check its Ray Layer Mask and Ray Length."
    return advice


def _may_change_later(name: str, sensor: ObservationSpec, evidence: Evidence) -> bool:
    """Whether a constant sensor may be waiting for another goal, or for what a lesson adds."""
    if len(evidence.experience.sensors) == 1:
        return False
    has_lessons = bool(evidence.open_lessons) or evidence.has_passed_lesson
    is_camera = sensor.is_image and "grid" not in name.lower()
    return sensor.is_goal or (has_lessons and not is_camera)


def _describe_constant_entries(name: str, is_constant: Bools) -> str:
    indices = np.flatnonzero(is_constant)
    if _is_from_collect_observations(name):
        advice = "Values that never change can be removed."
    else:
        advice = (
            "In a ray sensor that is usual, unless a tag is never hit: check its Detectable Tags."
        )
    return (
        f"{len(indices)} of the {len(is_constant)} values of the sensor {name!r} have not "
        f"changed yet, such as at index {_list_first(indices)}. {advice}"
    )


def _list_first(indices: Ints) -> str:
    return ", ".join(str(index) for index in indices[:_MAX_LISTED])


def masked_choice(evidence: Evidence) -> Finding | None:
    """Report discrete choices that the agent has never been allowed to take."""
    steps = evidence.experience.steps
    if steps < 20_000:
        return None
    is_overdue = steps >= max(TRIAL_STEPS, min(evidence.settings.max_steps / 4, 1_000_000))
    warnings: list[str] = []
    notes: list[str] = []
    for branch, is_masked in enumerate(evidence.experience.always_masked):
        masked = np.flatnonzero(is_masked)
        if len(masked) == 0:
            continue
        if len(masked) == 1:
            subject = f"Choice {masked[0]} of branch {branch} has"
        else:
            listed = _list_first(masked)
            subject = f"{len(masked)} choices of branch {branch}, such as {listed}, have"
        text = f"{subject} been masked in all {steps:,} steps."
        leaves_no_choice = len(masked) >= len(is_masked) - 1
        is_hand_written = len(is_masked) <= _MAX_HAND_WRITTEN_CHOICES
        # Better play may yet unlock a choice, and so may a later lesson.
        is_suspect = leaves_no_choice or (is_overdue and is_hand_written)
        if is_suspect and not evidence.open_lessons:
            warnings.append(text)
        else:
            notes.append(text)
    texts = warnings or notes
    if not texts:
        return None
    return Finding(
        "masked-choice",
        "warning" if warnings else "note",
        f"{' '.join(texts[:_MAX_LISTED])} The agent cannot learn what it may never try. Check the "
        "condition in WriteDiscreteActionMask: SetActionEnabled takes true to allow a choice, and "
        "false to mask it.",
    )


def reward_scale(evidence: Evidence) -> Finding | None:
    """Report returns that are too large or too small for the critic."""
    settings = evidence.settings
    reward = evidence.experience.reward
    episodes = evidence.episodes
    signal = settings.reward_signals.extrinsic
    if signal is None or signal.strength == 0 or settings.hyperparameters.normalize_returns:
        return None
    length = fmean(episode.decisions for episode in episodes) if episodes else math.inf
    horizon = min(length, 1 / max(1 - signal.gamma, 1e-3))  # in steps
    # This is the root mean square of a sum of `horizon` independent rewards.
    typical_return = math.sqrt((horizon * reward.mean[0]) ** 2 + horizon * reward.variance[0])
    strength = abs(signal.strength)
    totals = (abs(each.reward) + abs(each.group_reward or 0) for each in episodes)
    # A sparse task is not small, and neither is a penalty for each step that adds up.
    largest = max(-reward.low[0], reward.high[0], *totals)
    is_settled = evidence.experience.steps >= 10_000 and bool(episodes) and not evidence.imitates
    if strength * typical_return > _LARGE_RETURN:
        exponent = round(math.log10(typical_return))
        facts = (
            f"Returns are about {strength * typical_return:,.0f} in size, too large for the critic"
        )
    elif is_settled and typical_return > 0 and strength * largest < _TINY_RETURN:
        exponent = math.floor(math.log10(largest))
        facts = f"No return exceeds {strength * largest:.1g}, which is lost in the critic's noise"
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
    """Report episodes that never end, or hardly ever."""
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
    """Report a scene without a Max Step, in which an episode ends only now and then by luck."""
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
    """Report a Play whose observations are unlike those of the earlier Plays."""
    changes = evidence.changed_observations
    return report_changed_observations(changes) if changes else None


def report_changed_observations(changes: str) -> Finding:
    return Finding(
        CHANGED_OBSERVATIONS,
        "warning",
        f"The observations are unlike any that the policy has learned from. {changes} If you did "
        "not mean to change them, stop and mend the scene. If you did, the policy has to learn "
        "the new observations.",
    )


def no_winner(evidence: Evidence) -> Finding | None:
    """Report self-play games that end without a winner."""
    games = evidence.games_without_winner
    if games < 100:
        return None
    # Untrained players often run out of time, so a long run is given longer.
    is_overdue = evidence.experience.steps >= min(evidence.settings.max_steps / 10, 500_000)
    return Finding(
        "no-winner",
        "warning" if is_overdue else "note",
        f"Hardly any of {games:,} games has had a winner that corral can tell, so the ELO means "
        "nothing and cannot choose the best model. End the episodes of all teams in the same "
        "step, with EndEpisode or EndGroupEpisode, and pay the winner more than the others.",
    )
