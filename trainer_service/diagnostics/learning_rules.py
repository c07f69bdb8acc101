"""Rules about how learning goes. `docs/how-to/not-learning.md` has an entry for each code."""

import math
from statistics import fmean, pstdev

from trainer_service.config.base import nearest_name
from trainer_service.core.stats.run_stats import Finding
from trainer_service.core.stats.update_stats import APPROXIMATE_KL, ENTROPY, EXPLAINED_VARIANCE, LAG
from trainer_service.diagnostics.evidence import CLEAR_ERRORS, TRIAL_STEPS, Evidence

_USUAL_GAMMA = 0.99


def no_progress(evidence: Evidence) -> Finding | None:
    """Self-play is left out, since its opponents improve too."""
    settings = evidence.settings
    progress = evidence.progress
    steps = evidence.lesson_steps
    sizes = settings.hyperparameters
    update_steps = sizes.buffer_size if sizes.is_on_policy else 0
    is_early = steps < max(TRIAL_STEPS, 5 * update_steps)
    if not (progress and evidence.has_reward) or settings.self_play or is_early:
        return None
    start, best, recent = progress
    errors = 3.0 if evidence.actions_have_effect is False else 2.0
    if recent.exceeds(start, errors) or best.exceeds(start, CLEAR_ERRORS):
        return None
    trial = max(min(settings.max_steps / 4, 1_000_000), 15 * update_steps)
    # With a sparse reward, the return is flat until exploration or imitation has paid off.
    is_exploring = evidence.explores or evidence.imitates
    if is_exploring and steps < max(trial, min(0.75 * settings.max_steps, 3_000_000)):
        return None
    # A trained policy may have nothing left to learn.
    is_overdue = evidence.began_untrained and steps >= trial
    return Finding(
        "no-progress",
        "warning" if is_overdue else "note",
        f"The mean return is {recent.mean:.3g}, and was {start.mean:.3g} about {steps:,} steps "
        f"ago. {_explain_no_progress(evidence)}",
    )


def _explain_no_progress(evidence: Evidence) -> str:
    settings = evidence.settings
    actions = evidence.experience.spec.actions
    sizes = settings.hyperparameters
    extrinsic = settings.reward_signals.extrinsic
    if evidence.actions_have_effect is False:
        return (
            "Its actions do not seem to affect its next observation or reward. Check that "
            "OnActionReceived applies them, that nothing undoes them, such as a kinematic "
            "Rigidbody, and that the Agent observes what they move."
        )
    effect = "Its actions do affect the scene. " if evidence.actions_have_effect else ""
    kl = evidence.typical(APPROXIMATE_KL)
    entropy = evidence.typical(ENTROPY)
    explained = evidence.typical(EXPLAINED_VARIANCE)
    length = fmean(episode.decisions for episode in evidence.episodes)
    has_decayed = (evidence.typical("Policy/Learning Rate") or 0) < sizes.learning_rate / 2
    if entropy is not None and entropy < (-1 if actions.continuous_size else 0.05):
        key = "beta" if sizes.is_on_policy else "init_entcoef"
        cause = (
            f"It has stopped exploring: the entropy is {entropy:.2g}. Start again with a higher "
            f"{key} or a lower learning_rate."
        )
    elif sizes.learning_rate < 1e-5 or (kl is not None and kl < 1e-6 and not has_decayed):
        cause = (
            f"Updates barely change it. Raise learning_rate from {sizes.learning_rate:g}; 3.0e-4 "
            "is usual."
        )
    elif extrinsic and extrinsic.gamma <= 0.9 and length > 2 * _horizon(extrinsic.gamma):
        cause = (
            f"With a gamma of {extrinsic.gamma:g} it sees few of an episode's {length:.0f} "
            "decisions. Set `gamma: 0.99` under reward_signals.extrinsic."
        )
    elif explained is not None and explained < 0.1:
        cause = (
            f"Its critic explains {max(0, explained):.0%} of the returns, so it may not observe "
            "what decides them. Add that to CollectObservations, or add `memory` under "
            "network_settings."
        )
    else:
        cause = "Check that better play earns more reward, and try an easier first lesson."
    return effect + cause


def distant_rewards(evidence: Evidence) -> Finding | None:
    experience = evidence.experience
    signal = evidence.settings.reward_signals.extrinsic
    if not (signal and signal.strength) or experience.outcomes.steps < 20_000:
        return None
    gamma = signal.gamma
    interval = experience.feedback_interval
    # A reward is discounted to under 1% over 5 horizons, and to under 0.005% over 10.
    horizons = interval / _horizon(gamma)
    if horizons <= 5:
        return None
    cure = "Add smaller rewards on the way, or raise the Decision Period."
    if gamma < _USUAL_GAMMA:
        cure = f"Set `gamma: {_USUAL_GAMMA}` under reward_signals.extrinsic."
        if interval > 5 * _horizon(_USUAL_GAMMA):
            cure += " Add smaller rewards on the way too."
    elif not evidence.has_reward:
        return None  # `no-reward` says it all.
    # A rare penalty, as for a crash, usually follows its cause closely.
    has_only_penalties = experience.reward.low[0] < experience.reward.high[0] <= 0
    may_do_well = evidence.has_learned or not evidence.began_untrained or has_only_penalties
    return Finding(
        "distant-rewards",
        "warning" if horizons > 10 and gamma < _USUAL_GAMMA and not may_do_well else "note",
        f"With a gamma of {gamma:g} the agent looks about {_horizon(gamma):,.0f} decision(s) "
        f"ahead, but its rewards are {interval:,.0f} or more decisions apart. {cure}",
    )


def _horizon(gamma: float) -> float:
    """Return the decisions over which a reward is discounted to about a third."""
    return 1 / (1 - gamma) if gamma < 1 else math.inf


def collapse(evidence: Evidence) -> Finding | None:
    if not evidence.progress or evidence.settings.self_play:
        return None
    start, best, recent = evidence.progress
    had_skill = not evidence.began_untrained or evidence.has_learned
    # Where a trained policy began, random play is unknown, and zero stands in for it.
    gain = best.mean - start.mean
    half = (gain if evidence.began_untrained else max(gain, abs(best.mean))) / 2
    # A fall is not far if it is small beside the differences between episodes.
    spread = pstdev([each.reward for each in evidence.episodes] or [0.0])
    is_far = best.mean - recent.mean > max(half, spread / 2)
    if not (had_skill and is_far and best.exceeds(recent, CLEAR_ERRORS)):
        return None
    return Finding(
        "collapse",
        "warning",
        f"The mean return has fallen to {recent.mean:.3g}, from {best.mean:.3g} at step "
        f"{best.step:,}. The best model is kept as {evidence.best_model}. If the scene has not "
        "changed, halve learning_rate or double buffer_size.",
    )


def large_updates(evidence: Evidence) -> Finding | None:
    """Imitation and `--auto` are left out, since they are meant to move the policy far."""
    settings = evidence.settings
    actions = evidence.experience.spec.actions
    kl = evidence.typical(APPROXIMATE_KL)
    rate = settings.hyperparameters.learning_rate
    limit = 0.5 * (actions.continuous_size + actions.branches)
    if kl is None or kl < limit or evidence.imitates or settings.auto:
        return None
    if progress := evidence.progress:  # A policy that is sure of its choices has a large KL too.
        start, best, recent = progress
        if (
            recent.exceeds(start, CLEAR_ERRORS)
            and best.mean - recent.mean < (best.mean - start.mean) / 4
        ):
            return None
    return Finding(
        "large-updates",
        "warning",
        f"Each update changes the policy too much: its KL divergence is {kl:.2g}, where 0.02 for "
        f"each action is usual. Lower learning_rate from {rate:g} to {min(rate / 3, 1e-3):.1e}.",
    )


def policy_lag(evidence: Evidence) -> Finding | None:
    settings = evidence.settings
    lag = evidence.typical(LAG)
    sizes = settings.hyperparameters
    agents = evidence.experience.agents
    if lag is None or lag <= 4 or settings.auto or not sizes.is_on_policy:
        return None
    advised = max(agents, math.ceil(sizes.buffer_size * lag / 2))
    return Finding(
        "policy-lag",
        "warning",
        f"It learns from steps that are {lag:.1f} updates old on average, which slows learning. "
        f"For its {agents} agents, raise buffer_size from {sizes.buffer_size} to {advised}.",
    )


def intrinsic_reward(evidence: Evidence) -> Finding | None:
    """Only a note, since it is as intended until the scene's reward has been found."""
    if not (extrinsic := evidence.typical("Policy/Extrinsic Reward")):
        return None
    for name, signal in evidence.settings.reward_signals.enabled.items():
        reward = evidence.typical(f"Policy/{name.capitalize()} Reward") or 0
        if name != "gail" and abs(reward) > 10 * max(abs(extrinsic), *_magnitudes(evidence)):
            return Finding(
                "intrinsic-reward",
                "note",
                f"An episode earns {reward:.3g} from {name}, and {extrinsic:.3g} from the scene. "
                f"If it ignores its task, lower that signal's strength from {signal.strength:g}.",
            )
    return None


def _magnitudes(evidence: Evidence) -> list[float]:
    return [-evidence.experience.reward.low[0], evidence.experience.reward.high[0]]


def stalled_lesson(evidence: Evidence) -> Finding | None:
    steps = evidence.lesson_steps
    progress = evidence.progress
    if evidence.unreported_stats and steps >= 3 * evidence.settings.summary_freq:
        parameter, stat = next(iter(evidence.unreported_stats.items()))
        nearest = nearest_name(stat, evidence.known_tags)
        cure = f"Did you mean {nearest!r}?" if nearest else "Spell it as its tag in TensorBoard."
        return Finding(
            "stalled-lesson",
            "warning",
            f"The lesson of {parameter!r} waits for the stat {stat!r}, which has not been reported "
            f"in {steps:,} steps. {cure}",
        )
    if not (evidence.open_lessons and progress):
        return None
    if (flat_steps := progress.recent.step - progress.best.step) < max(100_000, steps / 2):
        return None
    return Finding(
        "stalled-lesson",
        "note",
        f"The lesson of {evidence.open_lessons[0]!r} has not ended, and the mean return has not "
        f"passed {progress.best.mean:.3g} in {flat_steps:,} steps. Check that its threshold can be "
        "reached.",
    )
