"""Choosing the learner's torch device."""

import logging
import warnings

import torch

from trainer_service.core.errors import CorralError
from trainer_service.policy.policy import Policy

log = logging.getLogger(__name__)

# Parameters times batch size. Such a step takes one core about 2 ms, as do a GPU's kernel launches.
_SMALL_STEP_SIZE = 15_000_000
_TORCH_URL = "https://pytorch.org/get-started/locally/"
_FIXES = {
    "not compiled with cuda": f"This torch is a CPU build; install a CUDA one from {_TORCH_URL}.",
    "no kernel image": f"This torch has no code for that GPU; install one that has: {_TORCH_URL}.",
    "out of memory": "Free the GPU's memory, or choose another with --torch-device cuda:N.",
    "driver": f"Update the NVIDIA driver, or install a torch for an older CUDA: {_TORCH_URL}.",
    "invalid device": "nvidia-smi lists the GPUs and their numbers.",
}


def choose_device(requested: str | None) -> torch.device:
    """Return the device that `--torch-device` requests, or else CUDA if it works, or else the CPU.

    Raises:
        CorralError: The requested device does not work.
    """
    if requested is None:
        with warnings.catch_warnings(action="ignore"):
            # Unlike `is_available`, this also counts a GPU whose driver is too old.
            if torch.cuda.device_count() == 0:
                return torch.device("cpu")
        if problem := _device_error("cuda"):
            log.warning("Training on the CPU, since torch cannot drive the GPU: %s", problem)
            return torch.device("cpu")
        return torch.device("cuda")
    if problem := _device_error(requested):
        raise CorralError(f"Cannot use the torch device {requested!r}: {problem}")
    return torch.device(requested)


def _device_error(name: str) -> str | None:
    """Return why a device cannot compute and how to fix that, or None if it works."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _compute_on(torch.device(name))
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fix = next((fix for symptom, fix in _FIXES.items() if symptom in cause.lower()), "")
        return f"{cause}. {fix}".strip()
    return None


def _compute_on(device: torch.device) -> None:
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).sum().item()


def advise_on_size(policy: Policy, batch_size: int) -> None:
    """Log a hint if an eager step of this policy is too small to gain from a GPU."""
    has_only_vectors = all(sensor.is_flat for sensor in policy.spec.observations)
    if (
        has_only_vectors
        and batch_size * sum(p.numel() for p in policy.parameters()) < _SMALL_STEP_SIZE
    ):
        log.info(
            "The network of %s is so small that --torch-device cpu is probably faster.",
            policy.spec.name,
        )
