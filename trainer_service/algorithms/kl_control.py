"""Steering the policy's learning rate by how far each update moves the policy."""

import torch
from torch import Tensor

_SMOOTHING = 0.25  # so that the measure is of an update's last few minibatches
_MIN_FACTOR, _MAX_FACTOR = 0.5, 1.5  # for one update
_MIN_SCALE, _MAX_SCALE = 0.01, 3.0


class KLController:
    """Scales a learning rate so that an update's KL divergence, per action, meets a target.

    Its state stays on the device, so that it works inside a captured step.
    """

    def __init__(self, device: torch.device) -> None:
        self._scale, self._kl = torch.ones((), device=device), torch.zeros((), device=device)

    def measure(self, log_ratios: Tensor) -> Tensor:
        """Estimate the divergence from the log-ratios, [B, A], to the update's starting policy."""
        kl = (log_ratios.exp() - 1 - log_ratios).mean()
        self._kl.lerp_(kl, _SMOOTHING)
        return kl

    def next_scale(self, target: float) -> Tensor:
        """Return the factor for the next update's rate. Divergence grows with the rate's square."""
        factor = (target / self._kl).sqrt().clamp(_MIN_FACTOR, _MAX_FACTOR)
        self._scale.mul_(torch.where(self._kl > 0, factor, 1.0)).clamp_(_MIN_SCALE, _MAX_SCALE)
        return self._scale.clone()

    def state(self) -> dict[str, Tensor]:
        return {"rate_scale": self._scale, "kl": self._kl}
