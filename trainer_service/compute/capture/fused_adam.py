"""The private torch kernel behind `torch.optim.Adam(fused=True)`."""

import logging
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_BETA_1 = 0.9
_EPSILON = 1e-8


def fused_adam_step(
    parameters: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    learning_rate: Tensor,
    beta_2: float = 0.999,
) -> None:
    """Update flat parameters and both moments in place. `step` already counts this step."""
    if not hasattr(torch, "_fused_adam_"):
        _warn_once_of_missing_kernel()
        exp_avg.lerp_(gradient, 1 - _BETA_1)
        exp_avg_sq.lerp_(gradient.square(), 1 - beta_2)
        deviation = (exp_avg_sq / (1 - beta_2**step)).sqrt() + _EPSILON
        parameters.sub_(learning_rate / (1 - _BETA_1**step) * exp_avg / deviation)
        return
    torch._fused_adam_(
        [parameters],
        [gradient],
        [exp_avg],
        [exp_avg_sq],
        [],  # AMSGrad's maxima
        [step],
        lr=learning_rate,
        beta1=_BETA_1,
        beta2=beta_2,
        weight_decay=0.0,
        eps=_EPSILON,
        amsgrad=False,
        maximize=False,
    )


@cache
def _warn_once_of_missing_kernel() -> None:
    log.warning("torch %s lacks the fused Adam, so training is slower.", torch.__version__)
