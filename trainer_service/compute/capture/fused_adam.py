"""The private torch kernel behind `torch.optim.Adam(fused=True)`."""

import torch
from torch import Tensor


def fused_adam_step(
    parameters: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    learning_rate: Tensor,
) -> None:
    """Update flat parameters and both moments in place. `step` already counts this step."""
    torch._fused_adam_(
        *([parameters], [gradient], [exp_avg], [exp_avg_sq], [], [step]),
        lr=learning_rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
