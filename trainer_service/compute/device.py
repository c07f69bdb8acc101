"""Choosing where the learner computes."""

import logging
import warnings

import torch

from trainer_service.core.errors import CorralError
from trainer_service.policy.policy import Policy

log = logging.getLogger(__name__)

# Weights times rows. One core takes about 2 ms over such a step, which a GPU's launches would too.
_SMALL_STEP = 15_000_000
_GET_TORCH = "https://pytorch.org/get-started/locally/"
_FIXES = {
    "not compiled with cuda": f"This torch is a CPU build; install a CUDA one from {_GET_TORCH}.",
    "no kernel image": f"This torch has no code for that GPU; install one that has: {_GET_TORCH}.",
    "out of memory": "Free the GPU's memory, or choose another with --torch-device cuda:N.",
    "driver": f"Update the NVIDIA driver, or install a torch for an older CUDA: {_GET_TORCH}.",
    "invalid device": "nvidia-smi lists the GPUs and their numbers.",
}


def choose_device(requested: str | None) -> torch.device:
    """Find a device that works: the one asked for, or else CUDA, or else the CPU.

    Args:
        requested: `--torch-device`, if it was given.

    Raises:
        CorralError: The requested device does not work.
    """
    if requested is None:
        with warnings.catch_warnings(action="ignore"):
            # Unlike `is_available`, this also counts a GPU whose driver is too old.
            if torch.cuda.device_count() == 0:
                return torch.device("cpu")
        if trouble := _trouble("cuda"):
            log.warning("Training on the CPU, since torch cannot drive the GPU: %s", trouble)
            return torch.device("cpu")
        return torch.device("cuda")
    if trouble := _trouble(requested):
        raise CorralError(f"Cannot use the torch device {requested!r}: {trouble}")
    return torch.device(requested)


def _trouble(name: str) -> str | None:
    """Say why a device cannot compute and how to mend that, or nothing if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _compute_on(torch.device(name))
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        fix = next((fix for sign, fix in _FIXES.items() if sign in cause.lower()), "")
        return f"{cause}. {fix}".strip()
    return None


def _compute_on(device: torch.device) -> None:
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).sum().item()


def advise_on_size(policy: Policy, batch_size: int) -> None:
    """Say so if a GPU would spend its time launching kernels.

    Args:
        policy: One that is to be trained eagerly on a GPU.
        batch_size: Its setting.
    """
    is_plain = all(sensor.is_flat for sensor in policy.spec.observations)
    if is_plain and batch_size * sum(p.numel() for p in policy.parameters()) < _SMALL_STEP:
        log.info(
            "The network of %s is so small that --torch-device cpu is probably faster.",
            policy.spec.name,
        )
