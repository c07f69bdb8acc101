"""Choosing how one behaviour's networks compute: the device, captured steps and bfloat16."""

import logging
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from trainer_service.compute.device import has_bf16
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.run import RunSettings
from trainer_service.core.seeds import derive_seed
from trainer_service.core.specs import BehaviorSpec
from trainer_service.demos.loading import load_demonstrations
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy
from trainer_service.restore.tensors import load_teacher
from trainer_service.rewards.signal_set import REWARD_SIGNALS

log = logging.getLogger(__name__)

_LARGE_STEP = 15_000_000
"""From this many multiplications in a minibatch's forward pass on, arithmetic outweighs the cost of
calling the operators, so that a GPU or bfloat16 is faster."""


class DeviceSetup:
    """Makes one behaviour's `Workshop`, on the device that suits the size of its gradient step.

    A rule by size repeats from run to run. A timing would not, and the device changes the rounding.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        run: RunSettings,
        devices: Sequence[torch.device],
    ) -> None:
        """Load the demonstrations, and measure the policy if its size decides anything.

        Args:
            devices: A single device, or else a GPU and then the CPU.
        """
        self._spec = spec
        self._run = run
        # Under --inference nothing is trained, so a GPU would only take up memory.
        self._devices = devices[-1:] if run.checkpoint_settings.inference else devices
        self._row_multiplications = 0
        if len(self._devices) > 1 or settings.auto:
            self._row_multiplications = _count_multiplications(spec, settings)
        self._demonstrations = cache(partial(load_demonstrations, spec))
        # Loaded now, since the networks are built under a lock that all behaviours share.
        for path in dict.fromkeys(settings.demo_paths.values()):
            steps = len(self._demonstrations(path))
            log.info("%s learns from %s steps in %s.", spec.name, f"{steps:,}", path)

    def device_for(self, settings: BehaviorSettings) -> torch.device:
        return self._devices[0] if self._is_large(settings) else self._devices[-1]

    def wants_bf16(self, device: torch.device, settings: BehaviorSettings) -> bool:
        """Follow `--bf16` or `--no-bf16`, or else let `--auto` choose for a large step on a CPU."""
        is_wanted = self._run.torch_settings.bf16
        if is_wanted is None:
            is_wanted = settings.auto and device.type == "cpu" and self._is_large(settings)
        return is_wanted and has_bf16(device)

    def should_move(self, shop: Workshop, settings: BehaviorSettings) -> bool:
        """Whether a growing batch has left the CPU behind, and the optimizer can be built anew.

        A replay buffer, and whatever a plugin keeps besides its tensors, would be lost.
        """
        gpu = self._devices[0]
        has_outgrown = shop.device != gpu and self.device_for(settings) == gpu
        has_only_tensors = (
            settings.hyperparameters.is_on_policy
            and not settings.has_plugin_algorithm
            and settings.reward_signals.enabled.keys() <= REWARD_SIGNALS.keys()
        )
        return has_outgrown and has_only_tensors

    def make_workshop(self, settings: BehaviorSettings) -> Workshop:
        """Also make the chosen device the calling thread's current one."""
        device = self.device_for(settings)
        if len(self._devices) > 1:
            log.info(
                "%s trains on %s, which suits its network at a batch_size of %d.",
                self._spec.name,
                device,
                settings.hyperparameters.batch_size,
            )
        if self._run.torch_settings.bf16 and not has_bf16(device):
            log.warning("%s trains without --bf16, which this %s lacks.", self._spec.name, device)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # for this thread's events and pinned memory
        return Workshop(
            self._spec,
            device,
            seed=derive_seed(self._run.env_settings.seed, self._spec.name),
            demonstrations=self._demonstrations,
            captures=_captures_steps(settings, self._run, device),
            teacher=partial(load_teacher, self._spec),
        )

    def _is_large(self, settings: BehaviorSettings) -> bool:
        return self._row_multiplications * settings.hyperparameters.batch_size >= _LARGE_STEP


def _captures_steps(settings: BehaviorSettings, run: RunSettings, device: torch.device) -> bool:
    options = run.torch_settings
    if options.eager or (device.type != "cpu" and not options.cuda_graphs):
        return False
    signals = settings.reward_signals.enabled.values()
    networks = [settings.policy, *(signal.network_settings for signal in signals)]
    return all(network.can_be_captured for network in networks)


@torch.no_grad()
def _count_multiplications(spec: BehaviorSpec, settings: BehaviorSettings) -> int:
    """Count the multiplications of the policy's linear layers and convolutions, for one row."""
    counts: list[int] = []

    def count(layer: nn.Linear | nn.Conv2d, _inputs: object, output: Tensor) -> None:
        counts.append(output.numel() * layer.weight[0].numel())

    with seeded(0):
        policy = Policy(spec, settings.policy)
    for layer in policy.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(count)
    observations = [torch.ones(1, *sensor.shape) for sensor in spec.observations]
    policy(observations, torch.ones(()), torch.zeros(1, settings.policy.memory_size))
    return sum(counts)
