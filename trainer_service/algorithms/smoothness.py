"""The loss of `smoothness`: the temporal term of CAPS (arXiv 2012.06644)."""

import torch
from torch import Tensor

from trainer_service.compute.batch import Batch
from trainer_service.policy.policy import Policy

SMOOTHNESS_LOSS = "Losses/Smoothness Loss"


def action_changes(policy: Policy, steps: Batch) -> Tensor:
    """Return how far the policy's mean action moves from each step to its next decision, [B].

    Discrete actions count only if there are no others. Beside steering they are mostly buttons,
    which are meant to be pressed for a moment.
    """
    rows = torch.cat([steps.decision, steps.outcome])
    memory = steps.rows.memory.index_select(0, rows)
    mask = steps.action_mask.repeat(2, 1)  # A change that a new mask forces is not the policy's.
    distributions, _ = policy(steps.observations_at(rows), mask, memory)
    kind = "continuous" if "continuous" in distributions else "discrete"
    now, then = distributions[kind].centre().chunk(2)
    change: Tensor = (then - now).abs().mean(dim=1)
    return change * ~steps.ended
