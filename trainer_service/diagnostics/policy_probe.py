"""What a policy would do on some recent steps without its sampling, or with another goal."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer_service.compute.batch import upload
from trainer_service.core.stats.run_stats import MAX_TABLE_ROWS
from trainer_service.core.trajectories import Trajectories
from trainer_service.diagnostics.evidence import PolicyProbe
from trainer_service.diagnostics.experience import one_hot_choices
from trainer_service.policy.distributions import Distribution
from trainer_service.policy.policy import Policy

PROBE_INTERVAL_STEPS = 4000
_STEPS = 512
_MAX_BYTES = 4 << 20


@torch.no_grad()
def probe_policy(
    policy: Policy, trajectories: Trajectories, device: torch.device, rng: np.random.Generator
) -> PolicyProbe:
    spec = policy.spec
    rows = trajectories.rows
    affordable = _MAX_BYTES // max(1, sum(sensor.nbytes for sensor in spec.observations))
    sample = rng.permutation(trajectories.decision)[: min(_STEPS, max(2, affordable))]
    observations = [upload(readings[sample], device) for readings in rows.observations]
    mask = upload(rows.action_mask[sample].astype(np.float32), device)
    memory = upload(rows.memory[sample], device)
    distributions, _ = policy(observations, mask, memory)

    def effect_of_swapping(are_swapped: Sequence[bool]) -> float:
        pairs = zip(observations, are_swapped, strict=True)
        swapped = [each.roll(1, dims=0) if is_swapped else each for each, is_swapped in pairs]
        return _distance(distributions, policy(swapped, mask, memory)[0])

    are_goals = [sensor.is_goal for sensor in spec.observations]
    effects = [0.0, 0.0]
    has_varied_goal = any(
        is_goal and bool((readings != readings[0]).any())
        for readings, is_goal in zip(observations, are_goals, strict=True)
    )
    if has_varied_goal:
        effects = [effect_of_swapping(are_goals), effect_of_swapping([True] * len(are_goals))]

    counts = np.zeros((3, 0))
    if discrete := distributions.get("discrete"):
        likeliest = one_hot_choices(spec, discrete.mode().cpu().numpy())
        by_step = rows.action_mask[sample], discrete.describe().cpu().numpy(), likeliest
        counts = np.array([each.sum(axis=0) for each in by_step])[:, :MAX_TABLE_ROWS]
    allowed, expected, likeliest_counts = counts.tolist()
    return PolicyProbe(len(sample), allowed, expected, likeliest_counts, *effects)


def _distance(first: Mapping[str, Distribution], second: Mapping[str, Distribution]) -> float:
    differences: list[Tensor] = [first[kind].centre() - second[kind].centre() for kind in first]
    return sum(float(each.abs().sum()) for each in differences)
