"""Checkpoints in memory, of networks that have seen given observations."""

from pathlib import Path

import numpy as np
import torch

from tests.support.data import (
    DECISION,
    TERMINATED,
    make_fragment,
    make_optimizer,
    make_trajectories,
)
from trainer_service.compute.workshop import Workshop
from trainer_service.diagnostics.experience import measure_experience
from trainer_service.policy.normalizer import Normalizer
from trainer_service.restore.behavior import restore_behavior
from trainer_service.restore.start import BehaviorStart
from trainer_service.restore.tensors import without_adam
from trainer_service.runs.checkpoint import Checkpoint
from trainer_service.runs.metadata import CheckpointMetadata, CurriculumState


def random_optimizer(spec, settings):
    """Make an optimizer in which no weight or bias is zero, as after training."""
    optimizer = make_optimizer(spec, settings)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in without_adam(optimizer.state()).items():
        if tensor.is_floating_point() and tensor.ndim and ".normalizer." not in name:
            tensor.detach().add_(0.2 * torch.rand(tensor.shape, generator=generator) - 0.1)
    return optimizer


def checkpoint_after(optimizer, settings, readings, evidence=None, *, has_evidence=True):
    """Show an optimizer the readings, one array for each sensor, and save it."""
    spec = optimizer.policy.spec
    rows = len(readings[0])
    parts = {name: each for name, each in optimizer.state().items() if ".normalizer." in name}
    for owner in {name.partition("normalizer.")[0] for name in parts}:
        normalizer = Normalizer(spec.observations, enabled=True)
        prefix = f"{owner}normalizer."
        own = {n.removeprefix(prefix): t for n, t in parts.items() if n.startswith(prefix)}
        normalizer.load_state_dict(own, assign=True)
        normalizer.absorb([torch.from_numpy(each) for each in readings])
    observations = {f"obs_{i}": each for i, each in enumerate(readings)}
    steps = make_trajectories(
        make_fragment([DECISION] * (rows - 1) + [TERMINATED], spec, **observations)
    )
    experience = measure_experience(spec, steps, None, np.random.default_rng(0), squashed=False)
    metadata = CheckpointMetadata.model_construct(
        spec=spec,
        settings=settings.model_dump(mode="json"),
        curriculum=CurriculumState(),
        evidence={"began_untrained": True},
    )
    tensors = {name: t.detach().numpy().copy() for name, t in optimizer.state().items()}
    arrays = {}
    if has_evidence:
        arrays = experience.to_arrays() | dict(evidence or {})
    return Checkpoint(Path("old"), metadata, tensors, evidence=arrays)


def initialize(spec, settings, source, changed_at=None):
    """Return an optimizer for `spec` that starts from a checkpoint, and what else was restored."""
    optimizer = make_optimizer(spec, settings, seed=1)
    shop = Workshop(spec, torch.device("cpu"), 1, None, False)
    start = BehaviorStart(initial=source, changed_at=changed_at)
    return optimizer, restore_behavior(optimizer.state(), shop, settings, start)


@torch.no_grad()
def features(optimizer, readings):
    """Return what the first layers of the policy and of any critic make of raw readings."""
    policy = optimizer.policy
    inputs = policy.normalizer([torch.from_numpy(np.ascontiguousarray(r)) for r in readings])
    found = [policy.trunk.body(inputs)]
    critic = getattr(optimizer, "critic", None)
    value_network = getattr(critic, "value", critic)  # SAC's critic holds several networks.
    if trunk := getattr(value_network, "trunk", None):
        found.append(trunk.body(inputs))
    if observer := getattr(critic, "observer", None):
        found.append(observer(torch.cat(critic.senses.encode(inputs), dim=1)))
    return found


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
