"""Deciding which trials to stop early."""

import math

import optuna
from optuna.trial import FrozenTrial
from typing_extensions import override

from corral.tuning.records import Measurement

MEASUREMENTS = "measurements"
"""The user attribute of an Optuna trial that lists its measurements, oldest first."""

_FIRST_RUNG_PERCENT = 20
_CLEAR_GAP = 2.0  # in standard errors of the difference between two scores


class CautiousPruner(optuna.pruners.SuccessiveHalvingPruner):
    """Stops a trial that is in the worse half at 20%, 40% or 80% of its steps, and clearly behind.

    Early scores are mostly noise, so successive halving alone would stop many good trials. The
    pruner has no state outside the study's storage, so a resumed search prunes as it did before.
    """

    def __init__(self) -> None:
        super().__init__(min_resource=_FIRST_RUNG_PERCENT, reduction_factor=2)

    @override
    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        # Optuna's check comes first, because it also stores the trial's score for the rung.
        return super().prune(study, trial) and _is_clearly_behind(trial, study.trials)


def measurements_of(trial: FrozenTrial) -> list[Measurement]:
    return [Measurement.model_validate(each) for each in trial.user_attrs.get(MEASUREMENTS, [])]


def _is_clearly_behind(trial: FrozenTrial, trials: list[FrozenTrial]) -> bool:
    """Compare a trial's latest score with the best score that any trial had at the same stage."""
    own = measurements_of(trial)[-1]
    rivals = [own]
    for other in trials:
        # A fast trial can pass a stage between two measurements. Its earlier score then counts.
        so_far = [each for each in measurements_of(other) if each.stage <= own.stage]
        # A rival that has gone further past the limits may owe its score to that.
        if so_far and measurements_of(other)[-1].excess <= own.excess:
            rivals.append(so_far[-1])
    leader = max(rivals, key=lambda each: each.objective)
    margin = _CLEAR_GAP * math.hypot(own.standard_error, leader.standard_error)
    return leader.objective - own.objective > margin
