"""Deciding whether an evaluation passes, for continuous integration."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from corral.evaluation.scores import STOPPED_EARLY, Evaluation
from trainer_service.config.base import nearest_name
from trainer_service.core.errors import CorralError
from trainer_service.core.scoring.confidence import Estimate
from trainer_service.core.scoring.limits import describe_breaches

log = logging.getLogger(__name__)

_FALSE_ALARMS = 0.01  # the chance that any stat of an unchanged build differs from the baseline's
_MIN_SAMPLES_TO_MISS = 10  # A rarer stat may be absent by chance.


class BaselineEntry(BaseModel, allow_inf_nan=False):
    """The part of an earlier `corral evaluate --json` that is compared."""

    behavior: str
    team: int
    reward: Estimate = Field(alias="return")
    group_reward: Estimate | None = Field(alias="group_return")
    parameters: dict[str, str] | None = None
    stat_estimates: dict[str, Estimate] = {}


_BASELINE = TypeAdapter[list[BaselineEntry]](Annotated[list[BaselineEntry], Field(min_length=1)])


def read_baseline(path: Path) -> list[BaselineEntry]:
    try:
        return _BASELINE.validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise CorralError(f"Cannot read the baseline {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise CorralError(
            f"{path} is not a baseline. Save one from a sound build, with corral evaluate --json."
        ) from None


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The conditions that an evaluation must meet. A model must also keep to its limits.

    Attributes:
        min_rewards: By behaviour. The key "" is for behaviours that are not listed.
    """

    min_rewards: Mapping[str, float] = field(default_factory=dict)
    min_stats: Mapping[str, float] = field(default_factory=dict)
    max_stats: Mapping[str, float] = field(default_factory=dict)
    baseline: Sequence[BaselineEntry] = ()

    @property
    def has_conditions(self) -> bool:
        return bool(self.min_rewards or self.min_stats or self.max_stats or self.baseline)

    def judges(self, results: Sequence[Evaluation]) -> bool:
        return self.has_conditions or any(each.limits for each in results)

    def find_failures(self, results: Sequence[Evaluation]) -> list[str]:
        """Return a sentence for each reason to fail. Stats and faults are the whole scene's."""
        faults = results[0].faults
        has_scores = any(each.reward for each in results)
        if not has_scores:
            return faults
        breaches = list(self._check_limits(results))
        if self.judges(results) and not all(each.is_complete for each in results):
            return [*faults, STOPPED_EARLY]
        if not self.has_conditions:
            return breaches
        # The baseline of a sweep has entries for every combination of the parameters.
        matching = [each for each in self.baseline if each.parameters == results[0].parameters]
        is_of_sweep = any(each.parameters != self.baseline[0].parameters for each in self.baseline)
        if is_of_sweep and not matching:
            return [*faults, "The baseline has no entry for these parameters."]
        own_baseline = replace(self, baseline=matching or self.baseline)
        return [
            *faults,
            *self._check_rewards(results),
            *self._check_stats(results[0].stats),
            *breaches,
            *own_baseline._check_baseline(results),
            *own_baseline._check_baseline_stats(results),
        ]

    def _check_limits(self, results: Sequence[Evaluation]) -> Iterator[str]:
        """Hold each model to the limits of its training, unless a flag gives the same bound."""
        for behavior, result in {each.behavior: each for each in results}.items():
            episodes = sum(len(each.episodes) for each in results if each.behavior == behavior)
            limits = [
                replace(
                    limit,
                    min=None if limit.stat in self.min_stats else limit.min,
                    max=None if limit.stat in self.max_stats else limit.max,
                )
                for limit in result.limits
            ]
            limits = [limit for limit in limits if (limit.min, limit.max) != (None, None)]
            yield from describe_breaches(limits, result.stats_per_episode(max(1, episodes)))

    def _check_rewards(self, results: Sequence[Evaluation]) -> Iterator[str]:
        named = self.min_rewards.keys() - {""}
        for name in sorted(named - {each.behavior for each in results}):
            yield f"No agent of {name!r} appeared."
        default_least = self.min_rewards.get("", -math.inf)
        for each in results:
            least = self.min_rewards.get(each.behavior, default_least)
            if each.score is not None and each.score < least:
                yield f"{each.behavior} has a mean reward of {each.score:.4g}, below {least:g}."

    def _check_stats(self, stats: Mapping[str, float]) -> Iterator[str]:
        for key in {**self.min_stats, **self.max_stats}:
            if key not in stats:
                nearest = nearest_name(key, stats)
                hint = f" Did you mean {nearest!r}?" if nearest else ""
                yield f"The scene has not recorded the stat {key!r}.{hint}"
            elif stats[key] < self.min_stats.get(key, -math.inf):
                yield f"The stat {key!r} is {stats[key]:.4g}, below {self.min_stats[key]:g}."
            elif stats[key] > self.max_stats.get(key, math.inf):
                yield f"The stat {key!r} is {stats[key]:.4g}, above {self.max_stats[key]:g}."

    def _check_baseline(self, results: Sequence[Evaluation]) -> Iterator[str]:
        by_brain = {(each.behavior, each.team): each for each in results}
        for then in self.baseline:
            now = by_brain.get((then.behavior, then.team))
            if now is None:
                yield f"Team {then.team} of {then.behavior!r} is only in the baseline."
                continue
            if then.parameters not in (None, now.parameters):
                log.warning(
                    "The baseline had the parameters %s, not %s.", then.parameters, now.parameters
                )
            pairs = (
                ("return", then.reward, now.reward),
                ("group return", then.group_reward, now.group_reward),
            )
            for what, old, new in pairs:
                if old and not new:
                    yield f"{now.behavior} has no {what}, and the baseline has one."
                elif old and new and new.is_clearly_below(old):
                    yield (
                        f"{now.behavior}'s mean {what} is {new.mean:.4g}, clearly below the "
                        f"baseline's {old.mean:.4g}."
                    )

    def _check_baseline_stats(self, results: Sequence[Evaluation]) -> Iterator[str]:
        """Stats are the whole scene's, so the baseline's first entry has all of them."""
        if not self.baseline:
            return
        then = self.baseline[0]
        by_brain = {(each.behavior, each.team): each for each in results}
        now = by_brain.get((then.behavior, then.team), results[0])
        level = 1 - _FALSE_ALARMS / max(1, len(then.stat_estimates))
        for key, old in then.stat_estimates.items():
            new = now.stat_estimates.get(key)
            if new is None:
                if old.samples >= _MIN_SAMPLES_TO_MISS:
                    yield f"The scene has not recorded the baseline's stat {key!r}."
                continue
            if old.low is None or new.low is None:
                continue
            if key in now.summed_stats and now.reward:  # A total grows with the episodes.
                old = _scaled(old, now.reward.samples / max(1, then.reward.samples))
            if direction := self._forbidden_change(key, old, new, level):
                yield (
                    f"The stat {key!r} is {new.mean:.4g}, clearly {direction} the baseline's "
                    f"{old.mean:.4g}."
                )

    def _forbidden_change(self, key: str, old: Estimate, new: Estimate, level: float) -> str | None:
        """Return "below" or "above" if a stat has clearly moved in a direction that fails.

        Only a limit says which way is better, so without a limit a change either way fails.
        """
        may_fall = key in self.max_stats and key not in self.min_stats
        may_rise = key in self.min_stats and key not in self.max_stats
        if new.is_clearly_below(old, level) and not may_fall:
            return "below"
        if old.is_clearly_below(new, level) and not may_rise:
            return "above"
        return None


def _scaled(total: Estimate, factor: float) -> Estimate:
    return Estimate.from_error(total.mean * factor, total.standard_error * factor, total.samples)
