"""Choosing between a GPU and the CPU for one behaviour, by timing its steps on random data."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import torch

from trainer_service.algorithms.registry import build_buffer, build_optimizer
from trainer_service.compute.device import is_out_of_memory
from trainer_service.compute.workshop import Workshop
from trainer_service.config.behavior import BehaviorSettings
from trainer_service.config.rewards import RewardSignals
from trainer_service.core.fragment import Fragment, RowKind
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.trajectories import Trajectories
from trainer_service.policy.policy import Policy
from trainer_service.rewards.signal_set import REWARD_SIGNALS

log = logging.getLogger(__name__)

# Sizes are multiplications in a minibatch's forward pass. A small step takes one core about 2 ms,
# as do a GPU's kernel launches. A large step is not worth the wait for the CPU's time.
_SMALL_STEP = 15_000_000
_LARGE_STEP = 1_500_000_000
_TIMED_STEPS = 8
_AGENTS = 16


def choose_workshop(
    settings: BehaviorSettings, candidates: Sequence[Workshop], *, is_repeatable: bool
) -> Workshop:
    """Return the candidate whose device trains a behaviour fastest, and log why.

    Args:
        candidates: A single one, or else a GPU's and then the CPU's.
        is_repeatable: Choose by a fixed rule, since the device changes the rounding.
    """
    if len(candidates) == 1:
        return candidates[0]
    gpu, cpu = candidates
    size = _step_size(cpu, settings)
    if is_repeatable or settings.has_plugin_algorithm or size > _LARGE_STEP:
        chosen = cpu if size < _SMALL_STEP else gpu
        reason = "by the size of its network"
    else:
        gpu_s, cpu_s = (_time_if_it_fits(settings, shop) for shop in candidates)
        chosen = gpu if gpu_s < cpu_s else cpu
        reason = (
            f"since a step takes {gpu_s * 1e3:.1f} ms on the GPU and {cpu_s * 1e3:.1f} on the CPU"
        )
    log.info("%s trains on %s, %s.", chosen.spec.name, chosen.device, reason)
    return chosen


def time_step(settings: BehaviorSettings, shop: Workshop) -> float:
    """Return the seconds that a gradient step takes. No plugin's signal sees the random data."""
    signals = {n: s for n, s in settings.reward_signals.enabled.items() if n in REWARD_SIGNALS}
    hyperparameters = settings.hyperparameters
    steps = 2 * settings.hyperparameters.batch_size
    if not hyperparameters.is_on_policy:  # Two minibatches, from a small replay buffer.
        rates = dict.fromkeys(("steps_per_update", "reward_signal_steps_per_update"), steps / 2)
        sizes = {"buffer_init_steps": 0, "buffer_size": 4 * steps + _AGENTS}
        hyperparameters = hyperparameters.model_copy(update=rates | sizes)
    settings = settings.model_copy(
        update={
            "hyperparameters": hyperparameters,
            "reward_signals": RewardSignals.model_validate(signals or {"extrinsic": {}}),
            "behavioral_cloning": None,
        }
    )
    optimizer = build_optimizer(settings, replace(shop))  # The copy has generators of its own.
    experience = random_trajectories(shop.spec, settings, steps)
    minibatches = cycle(optimizer.prepare(experience, progress=0.0).minibatches)
    for _ in ("warm-up, which includes any capture", "timed"):
        began_s = time.perf_counter()
        results = [optimizer.update(each) for each in islice(minibatches, _TIMED_STEPS)]
        torch.stack([value for each in results for value in each.values()]).cpu()  # Waits.
    return (time.perf_counter() - began_s) / _TIMED_STEPS


def random_trajectories(
    spec: BehaviorSpec, settings: BehaviorSettings, steps: int, seed: int = 0, group_size: int = 4
) -> Trajectories:
    """Make at least `steps` random steps, in episodes of one length. Group size 0 is no groups."""
    rng = np.random.default_rng(seed)
    ticks = -(-steps // _AGENTS) + 1
    rows = Fragment.zeros(ticks * _AGENTS, spec, settings.network_settings.memory_size)
    for column in (*rows.observations, rows.continuous, rows.reward):
        is_image = column.dtype == np.uint8
        column[:] = (
            rng.integers(256, size=column.shape) if is_image else rng.normal(size=column.shape)
        )
    rows.discrete[:] = rng.integers(spec.actions.branch_sizes, size=rows.discrete.shape)
    rows.log_probs[:] = -1.0
    rows.action_mask[:] = True
    rows.tick[:], rows.agent[:] = np.divmod(np.arange(len(rows)), _AGENTS)
    rows.group[:] = group_size and 1 + rows.agent // group_size
    rows.kind[-_AGENTS:] = RowKind.TRUNCATED
    uncut = settings.model_copy(update={"time_horizon": ticks})
    buffer = build_buffer(uncut)
    buffer.add(0, rows)
    return buffer.pop_trajectories()


def _time_if_it_fits(settings: BehaviorSettings, shop: Workshop) -> float:
    try:
        return time_step(settings, shop)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return math.inf


@torch.no_grad()
def _step_size(shop: Workshop, settings: BehaviorSettings) -> int:
    """Count the multiplications of the policy's linear layers and convolutions in a minibatch."""
    spec = shop.spec
    counts: list[int] = []
    with shop.seeded():
        policy = Policy(spec, settings.policy)
    for layer in policy.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda layer, _, output: counts.append(output.numel() * layer.weight[0].numel())
            )
    observations = [torch.ones(1, *sensor.shape) for sensor in spec.observations]
    policy(observations, torch.ones(()), torch.zeros(1, settings.policy.memory_size))
    return sum(counts) * settings.hyperparameters.batch_size
