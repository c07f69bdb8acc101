"""Choosing how one behaviour's networks compute: the device, captured steps and bfloat16."""

import logging
from collections.abc import Sequence
from functools import cache, partial

import torch

from trainer_service.algorithms.timing import choose_workshop
from trainer_service.compute.device import has_bf16
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.demos.loading import load_demonstrations
from trainer_service.policy.body import uses_bf16
from trainer_service.restore.tensors import load_teacher

log = logging.getLogger(__name__)


def set_up_workshop(
    spec: BehaviorSpec,
    settings: BehaviorSettings,
    run: RunSettings,
    devices: Sequence[torch.device],
    *,
    lockstep: bool,
) -> Workshop:
    """Choose a behaviour's device, and make it the calling thread's current one.

    Args:
        devices: A single device, or else a GPU and then the CPU.
    """
    demonstrations = cache(partial(load_demonstrations, spec))
    # Loaded now, since the networks are built under a lock that all behaviours share.
    for path in settings.demo_paths.values():
        demonstrations(path)
    if devices[0].type == "cuda" and devices[0].index is not None:
        torch.cuda.set_device(devices[0])  # for this thread's events and pinned memory
    if run.checkpoint_settings.inference:
        devices = devices[-1:]  # Nothing is trained, so a GPU would only take up memory.
    candidates = [
        Workshop(
            spec,
            device,
            seed=derive_seed(run.env_settings.seed, spec.name),
            demonstrations=demonstrations,
            captures=_captures_steps(settings, run, device),
            teacher=partial(load_teacher, spec),
        )
        for device in devices
    ]
    return choose_workshop(settings, candidates, is_repeatable=lockstep)


def switch_to_bf16(shop: Workshop) -> None:
    """Let the calling thread's networks compute in bfloat16, or warn that the device cannot."""
    if has_bf16(shop.device):
        uses_bf16.set(True)
    else:
        log.warning("%s trains without --bf16, which this %s lacks.", shop.spec.name, shop.device)


def _captures_steps(settings: BehaviorSettings, run: RunSettings, device: torch.device) -> bool:
    options = run.torch_settings
    if options.eager or (device.type != "cpu" and not options.cuda_graphs):
        return False
    signals = settings.reward_signals.enabled.values()
    networks = [settings.policy, *(signal.network_settings for signal in signals)]
    return all(network.can_be_captured for network in networks)
