"""A run's figures from the ends of its curves, for a run that has not saved them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from corral.results.curves import Curve
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.score import Score
from trainer_service.core.stats.episode_stats import CUMULATIVE_REWARD, ELO, GROUP_REWARD
from trainer_service.core.stats.run_stats import BehaviorStats, Ledger, RunStats, TimeUse
from trainer_service.core.stats.update_stats import ENTROPY
from trainer_service.runs.stored_run import StoredRun

# The tags that the list of runs needs. Even a behaviour whose episodes never end has an entropy.
OUTLINE_TAGS = (CUMULATIVE_REWARD, GROUP_REWARD, ELO, ENTROPY)


def stats_of_curves(
    folder: StoredRun, curves: Mapping[tuple[str, str], Curve], settings: RunSettings | None
) -> RunStats | None:
    """Build a run's statistics from its curves, or return None if it has no curve.

    `max_steps` and `episodes` are 0 where they are unknown.
    """
    if not curves:
        return None
    behaviors = {}
    # The last checkpoint is a little past the last summary.
    final_steps = {name: step for name, (step, _) in folder.mlagents_results().items()}
    for name in sorted({name for name, _ in curves}):
        own = {tag: curve for (each, tag), curve in curves.items() if each == name}
        stats = _stats_of_behavior(own, _max_steps(settings, name))
        behaviors[name] = replace(stats, step=max(stats.step, final_steps.get(name, 0)))
    return RunStats(
        run_id=folder.name,
        state="",
        elapsed_s=max(0.0, *(float(curve.seconds[-1]) for curve in curves.values())),
        workers=0,
        behaviors=behaviors,
        lessons={},
        history=[],
        cursor=0,
        time=TimeUse(),
        parameters={},
    )


def bring_up_to_date(saved: RunStats, of_curves: RunStats) -> RunStats:
    """Take the step and the score from the curves, wherever they go on past the last save."""
    behaviors = of_curves.behaviors | saved.behaviors
    for name, later in of_curves.behaviors.items():
        if later.step > behaviors[name].step:
            behaviors[name] = replace(behaviors[name], step=later.step, score=later.score)
    return replace(saved, behaviors=behaviors, elapsed_s=max(saved.elapsed_s, of_curves.elapsed_s))


def _stats_of_behavior(curves: Mapping[str, Curve], max_steps: int) -> BehaviorStats:
    last = {tag: float(curve.values[-1]) for tag, curve in curves.items()}
    score = None
    if ELO in last:
        score = Score(last[ELO])
    elif CUMULATIVE_REWARD in last or GROUP_REWARD in last:
        score = Score(last.get(CUMULATIVE_REWARD, 0.0) + last.get(GROUP_REWARD, 0.0))
    return BehaviorStats(
        step=int(max(curve.steps[-1] for curve in curves.values())),
        max_steps=max_steps,
        training=False,
        episodes=0,
        mean_reward=last.get(CUMULATIVE_REWARD),
        mean_group_reward=last.get(GROUP_REWARD),
        elo=last.get(ELO),
        score=score,
        losses={},
        steps_per_s=0.0,
        policy_version=0,
        ledger=Ledger(),
    )


def _max_steps(settings: RunSettings | None, behavior: str) -> int:
    with suppress(CorralError):
        return settings.for_behavior(behavior).max_steps if settings else 0
    return 0
