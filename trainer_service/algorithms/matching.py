"""Matching a policy to another network, such as a teacher or a magnet."""

from collections.abc import Mapping

from torch import Tensor

from trainer_service.buffers.minibatch_sampler import MinibatchIndices
from trainer_service.buffers.packed_episodes import CriticMemory, PackedEpisodes
from trainer_service.compute.batch import Batch
from trainer_service.policy.distributions import Distribution
from trainer_service.policy.policy import Policy


def describe_actions(
    policy: Policy, memory: CriticMemory, steps: Batch, packed: PackedEpisodes
) -> dict[str, Tensor]:
    """Return what a policy would have done at an update's steps: [N, any] by kind of action."""
    encoded = packed.encode(
        lambda rows: policy.trunk.body(policy.normalizer(steps.observations_at(rows)))
    )
    features, _ = memory.unroll(policy.trunk.memory, encoded, packed)
    distributions = policy.distributions(features[packed.decision], steps.action_mask)
    return {kind: each.describe() for kind, each in distributions.items()}


def distance_to_targets(
    distributions: Mapping[str, Distribution],
    targets: Mapping[str, Tensor],
    indices: MinibatchIndices,
) -> Tensor:
    """Return a minibatch's mean distance from the result of `describe_actions`."""
    first, *others = (
        each.distance_to(indices.gather(targets[kind])) for kind, each in distributions.items()
    )
    return sum(others, start=first)
