"""Rules about how learning goes.

`docs/reference/findings.md` states each rule, and `docs/how-to/not-learning.md` gives its remedy.
"""

import math
from statistics import fmean, pstdev

from trainer_service.config.base import nearest_name
from trainer_service.core.stats.run_stats import Finding
from trainer_service.core.stats.update_stats import APPROXIMATE_KL, ENTROPY, EXPLAINED_VARIANCE, LAG
from trainer_service.diagnostics.evidence import CLEAR_ERRORS, TRIAL_STEPS, Evidence

_USUAL_GAMMA = 0.99
_SHORT_GAMMA = 0.9  # At or below this, the agent looks at most ten decisions ahead.
_MIN_STEPS_FOR_REWARD_INTERVAL = 20_000
_MIN_PLATEAU_STEPS = 100_000
_MAX_HEALTHY_LAG = 4  # updates


def no_progress(evidence: Evidence) -> Finding | None:
    """Report a return that has not risen. Self-play is exempt: its opponents improve too."""
    settings = evidence.settings
    progress = evidence.progress
    steps = evidence.lesson_steps
    hyperparameters = settings.hyperparameters
    update_steps = hyperparameters.buffer_size if hyperparameters.is_on_policy else 0
    is_early = steps < max(TRIAL_STEPS, 5 * update_steps)
    if progress is None or not evidence.has_reward or settings.self_play or is_early:
        return None
    if any(limit.weight for limit in evidence.limits):  # A penalty may hide the progress.
        return None
    start, best, recent = progress
    # If the actions seem to have no effect, a rise must be clearer to be believed.
    errors = 3.0 if evidence.actions_have_effect is False else 2.0
    if recent.exceeds(start, errors) or best.exceeds(start, CLEAR_ERRORS):
        return None
    allowed_steps = max(min(settings.max_steps / 4, 1_000_000), 15 * update_steps)
    # With a sparse reward, the return is flat until exploration or imitation has paid off.
    is_exploring = evidence.explores or evidence.imitates
    exploring_steps = max(allowed_steps, min(0.75 * settings.max_steps, 3_000_000))
    if is_exploring and steps < exploring_steps:
        return None
    # A trained policy may have nothing left to learn.
    is_overdue = evidence.began_untrained and steps >= allowed_steps
    return Finding(
        "no-progress",
        "warning" if is_overdue else "note",
        f"The mean return is {recent.mean:.3g}, and was {start.mean:.3g} about {steps:,} steps "
        f"ago. {_explain_no_progress(evidence)}",
    )


def _explain_no_progress(evidence: Evidence) -> str:
    cause = _cause_in_training(evidence)
    cause = cause or "Check that better play earns more reward, and try an easier first lesson."
    if evidence.actions_have_effect is None:
        return cause
    if evidence.actions_have_effect:
        return f"The agent's actions do affect the scene. {cause}"
    return (
        "The agent's actions do not seem to affect its next observation or reward. Check that "
        "OnActionReceived applies the actions, that nothing undoes them, such as a kinematic "
        "Rigidbody, and that the Agent observes what they move."
    )


def _cause_in_training(evidence: Evidence) -> str | None:
    """Name the likeliest reason in the training itself for a flat return, and its remedy."""
    hyperparameters = evidence.settings.hyperparameters

    entropy = evidence.typical(ENTROPY)
    # The entropy of a continuous action can be negative.
    lowest_entropy = -1 if evidence.experience.spec.actions.continuous_size else 0.05
    if entropy is not None and entropy < lowest_entropy:
        key = "beta" if hyperparameters.is_on_policy else "init_entcoef"
        return (
            f"The agent has stopped exploring: the entropy is {entropy:.2g}. Start again with a "
            f"higher {key} or a lower learning_rate."
        )

    rate = hyperparameters.learning_rate
    has_rate_decayed = (evidence.typical("Policy/Learning Rate") or 0) < rate / 2
    kl = evidence.typical(APPROXIMATE_KL)
    is_policy_still = kl is not None and kl < 1e-6
    if rate < 1e-5 or (is_policy_still and not has_rate_decayed):
        return (
            f"Updates barely change the policy. Raise learning_rate from {rate:g}; 3.0e-4 is usual."
        )

    extrinsic = evidence.settings.reward_signals.extrinsic
    length = fmean(episode.decisions for episode in evidence.episodes)
    if extrinsic and extrinsic.gamma <= _SHORT_GAMMA and length > 2 * _horizon(extrinsic.gamma):
        return (
            f"With a gamma of {extrinsic.gamma:g} the agent looks ahead over few of an episode's "
            f"{length:.0f} decisions. Set `gamma: 0.99` under reward_signals.extrinsic."
        )

    explained = evidence.typical(EXPLAINED_VARIANCE)
    if explained is not None and explained < 0.1:
        return (
            f"The critic explains {max(0, explained):.0%} of the returns, so the agent may not "
            "observe what decides its reward. Add the missing values in CollectObservations, or "
            "add `memory` under network_settings."
        )
    return None


def distant_rewards(evidence: Evidence) -> Finding | None:
    """Report rewards that are so far apart that gamma discounts them to almost nothing."""
    experience = evidence.experience
    signal = evidence.settings.reward_signals.extrinsic
    if signal is None or signal.strength == 0:
        return None
    if experience.outcomes.steps < _MIN_STEPS_FOR_REWARD_INTERVAL:
        return None
    gamma = signal.gamma
    interval = experience.feedback_interval
    # A reward is discounted to under 1% over 5 horizons, and to under 0.005% over 10.
    horizons = interval / _horizon(gamma)
    if horizons <= 5:
        return None
    advice = "Add smaller rewards on the way, or raise the Decision Period."
    if gamma < _USUAL_GAMMA:
        advice = f"Set `gamma: {_USUAL_GAMMA}` under reward_signals.extrinsic."
        if interval > 5 * _horizon(_USUAL_GAMMA):
            advice += " Add smaller rewards on the way too."
    elif not evidence.has_reward:
        return None  # The finding `no-reward` covers this case.
    # A rare penalty, as for a crash, usually follows its cause closely.
    has_only_penalties = experience.reward.low[0] < experience.reward.high[0] <= 0
    may_do_well = evidence.has_learned or not evidence.began_untrained or has_only_penalties
    is_serious = horizons > 10 and gamma < _USUAL_GAMMA and not may_do_well
    return Finding(
        "distant-rewards",
        "warning" if is_serious else "note",
        f"With a gamma of {gamma:g} the agent looks about {_horizon(gamma):,.0f} decision(s) "
        f"ahead, but its rewards are {interval:,.0f} or more decisions apart. {advice}",
    )


def _horizon(gamma: float) -> float:
    """Return the decisions over which a reward is discounted to about a third."""
    return 1 / (1 - gamma) if gamma < 1 else math.inf


def collapse(evidence: Evidence) -> Finding | None:
    """Report a return that has fallen far below its best."""
    if not evidence.progress or evidence.settings.self_play:
        return None
    start, best, recent = evidence.progress
    had_skill = not evidence.began_untrained or evidence.has_learned
    gain = best.mean - start.mean
    if not evidence.began_untrained:  # The return of random play is unknown, so zero stands in.
        gain = max(gain, abs(best.mean))
    # A fall is not far if it is small beside the differences between episodes.
    spread = pstdev(episode.reward for episode in evidence.episodes) if evidence.episodes else 0.0
    is_far = best.mean - recent.mean > max(gain, spread) / 2
    if not (had_skill and is_far and best.exceeds(recent, CLEAR_ERRORS)):
        return None
    return Finding(
        "collapse",
        "warning",
        f"The mean return has fallen to {recent.mean:.3g}, from {best.mean:.3g} at step "
        f"{best.step:,}. The best model is kept as {evidence.best_model}. If the scene has not "
        "changed, halve learning_rate or double buffer_size.",
    )


def plateau(evidence: Evidence) -> Finding | None:
    """Report a return that rose, and has then been level for long. The task may be solved."""
    improved = evidence.last_improvement
    if not (evidence.progress and improved) or evidence.settings.self_play:
        return None
    flat_steps = evidence.progress.recent.step - improved.step
    if flat_steps < max(_MIN_PLATEAU_STEPS, evidence.lesson_steps / 3):
        return None
    if collapse(evidence) or stalled_lesson(evidence):
        return None
    return Finding(
        "plateau",
        "note",
        f"The mean return has been about {improved.mean:.3g} for {flat_steps:,} steps. If the "
        f"agent plays well enough, stop the run. If not: {_cure_for_plateau(evidence)}",
    )


def _cure_for_plateau(evidence: Evidence) -> str:
    if cause := _cause_in_training(evidence):
        return cause
    wider = 2 * evidence.settings.network_settings.hidden_units
    return (
        "Watch it play, since it may have found an easy way to earn part of the reward. Reward "
        f"progress towards what it fails at, or try `hidden_units: {wider}` in a new run."
    )


def large_updates(evidence: Evidence) -> Finding | None:
    """Report updates that move the policy too far. Imitation and `--auto` are meant to do so."""
    settings = evidence.settings
    actions = evidence.experience.spec.actions
    kl = evidence.typical(APPROXIMATE_KL)
    rate = settings.hyperparameters.learning_rate
    limit = 0.5 * (actions.continuous_size + actions.branches)
    if kl is None or kl < limit or evidence.imitates or settings.auto:
        return None
    if _is_rising_steadily(evidence):  # A policy that is sure of its choices has a large KL too.
        return None
    return Finding(
        "large-updates",
        "warning",
        f"Each update changes the policy too much: its KL divergence is {kl:.2g}, where 0.02 for "
        f"each action is usual. Lower learning_rate from {rate:g} to {min(rate / 3, 1e-3):.1e}.",
    )


def _is_rising_steadily(evidence: Evidence) -> bool:
    """Whether the return has clearly risen, and has lost less than a quarter of its gain."""
    if evidence.progress is None:
        return False
    start, best, recent = evidence.progress
    is_near_best = best.mean - recent.mean < (best.mean - start.mean) / 4
    return recent.exceeds(start, CLEAR_ERRORS) and is_near_best


def policy_lag(evidence: Evidence) -> Finding | None:
    """Report an on-policy algorithm that trains on steps taken by much older weights."""
    settings = evidence.settings
    lag = evidence.typical(LAG)
    hyperparameters = settings.hyperparameters
    agents = evidence.experience.agents
    if lag is None or lag <= _MAX_HEALTHY_LAG or settings.auto or not hyperparameters.is_on_policy:
        return None
    advised = max(agents, math.ceil(hyperparameters.buffer_size * lag / 2))
    return Finding(
        "policy-lag",
        "warning",
        f"The policy learns from steps that are {lag:.1f} updates old on average, which slows "
        f"learning. For its {agents} agents, raise buffer_size from {hyperparameters.buffer_size} "
        f"to {advised}.",
    )


def intrinsic_reward(evidence: Evidence) -> Finding | None:
    """Report an intrinsic reward that dwarfs the scene's.

    This is only a note, since it is intended until the agent has found the scene's reward.
    """
    extrinsic = evidence.typical("Policy/Extrinsic Reward")
    if not extrinsic:
        return None
    step_rewards = evidence.experience.reward
    largest_from_scene = max(abs(extrinsic), -step_rewards.low[0], step_rewards.high[0])
    for name, signal in evidence.settings.reward_signals.enabled.items():
        reward = evidence.typical(f"Policy/{name.capitalize()} Reward") or 0
        if name != "gail" and abs(reward) > 10 * largest_from_scene:
            return Finding(
                "intrinsic-reward",
                "note",
                f"An episode earns {reward:.3g} from {name}, and {extrinsic:.3g} from the scene. "
                f"If the agent ignores its task, lower the strength of {name} from "
                f"{signal.strength:g}.",
            )
    return None


def stalled_lesson(evidence: Evidence) -> Finding | None:
    """Report a curriculum's lesson that seems unable to end."""
    return _lesson_without_its_stat(evidence) or _lesson_with_flat_return(evidence)


def _lesson_without_its_stat(evidence: Evidence) -> Finding | None:
    steps = evidence.lesson_steps
    if not evidence.unreported_stats or steps < 3 * evidence.settings.summary_freq:
        return None
    parameter, stat = next(iter(evidence.unreported_stats.items()))
    nearest = nearest_name(stat, evidence.known_tags)
    advice = f"Did you mean {nearest!r}?" if nearest else "Spell the stat as TensorBoard shows it."
    return Finding(
        "stalled-lesson",
        "warning",
        f"The lesson of {parameter!r} waits for the stat {stat!r}, which has not been reported "
        f"in {steps:,} steps. {advice}",
    )


def _lesson_with_flat_return(evidence: Evidence) -> Finding | None:
    progress = evidence.progress
    if not evidence.open_lessons or progress is None:
        return None
    flat_steps = progress.recent.step - progress.best.step
    if flat_steps < max(100_000, evidence.lesson_steps / 2):
        return None
    return Finding(
        "stalled-lesson",
        "note",
        f"The lesson of {evidence.open_lessons[0]!r} has not ended, and the mean return has not "
        f"passed {progress.best.mean:.3g} in {flat_steps:,} steps. Check that the lesson's "
        "threshold can be reached.",
    )


def going_in_circles(evidence: Evidence) -> Finding | None:
    """Report a policy that loses to an opponent that it has beaten before."""
    cycle = evidence.cycle
    if cycle is None:
        return None
    settings = evidence.settings
    advice = "Train with --auto, whose recipe for self-play closes in on a steady way to play."
    if settings.auto and not settings.hyperparameters.is_on_policy:
        advice = "Train with ppo or poca, which under --auto close in on a steady way to play."
    elif settings.auto:
        advice = "If this lasts, raise magnet under hyperparameters."
    return Finding(
        "going-in-circles",
        "note" if settings.auto else "warning",
        f"Play goes in circles. Against the opponent {cycle.opponent!r}, the policy took "
        f"{cycle.won_share:.0%} of the points by step {cycle.won_step:,}, but only "
        f"{cycle.lost_share:.0%} by step {cycle.lost_step:,}. It trades one habit for another, and "
        f"a player could exploit each. {advice}",
    )
