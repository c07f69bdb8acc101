"""A behaviour's spec, to and from `learner.proto`."""

from dataclasses import asdict
from typing import get_args

from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.unity_package import ImageOrder, UnityPackage
from trainer_service.messages.generated import learner_pb2 as pb

_MAX_VERSION_LENGTH = 64


def encode_spec(spec: BehaviorSpec) -> pb.BehaviorSpec:
    """Encode a spec.

    Args:
        spec: As a player describes it, or as a policy reads it.
    """
    return pb.BehaviorSpec(
        name=spec.name,
        observations=map(asdict, spec.observations),
        continuous_size=spec.actions.continuous_size,
        branch_sizes=spec.actions.branch_sizes,
        package_version=spec.package.version,
        image_order_override=spec.package.image_order_override,
    )


def decode_spec(spec: pb.BehaviorSpec) -> BehaviorSpec:
    """Do the reverse of `encode_spec`.

    Args:
        spec: From either side of the stream.

    Raises:
        ProtocolError: It is past a limit.
    """
    return BehaviorSpec(
        spec.name,
        tuple(
            ObservationSpec(s.name, tuple(s.shape), s.is_goal, s.is_8_bit, s.is_table)
            for s in spec.observations
        ),
        ActionSpec(spec.continuous_size, tuple(spec.branch_sizes)),
        UnityPackage(
            spec.package_version[:_MAX_VERSION_LENGTH],
            decode_image_order(spec.image_order_override),
        ),
    )


def decode_image_order(text: str) -> ImageOrder | None:
    """Read a field that overrides the order of uncompressed images.

    Args:
        text: Empty if the package version decides.
    """
    return text if text in get_args(ImageOrder) else None  # type: ignore[return-value]
