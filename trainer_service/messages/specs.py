"""Conversion of a behaviour's spec between `core.specs` and `learner.proto`."""

from dataclasses import asdict
from typing import get_args

from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.unity_package import ImageOrder, UnityPackage
from trainer_service.messages.generated import learner_pb2 as pb

_MAX_VERSION_LENGTH = 64


def encode_spec(spec: BehaviorSpec) -> pb.BehaviorSpec:
    return pb.BehaviorSpec(
        name=spec.name,
        observations=map(asdict, spec.observations),
        continuous_size=spec.actions.continuous_size,
        branch_sizes=spec.actions.branch_sizes,
        package_version=spec.package.version,
        image_order_override=spec.package.image_order_override,
    )


def decode_spec(spec: pb.BehaviorSpec) -> BehaviorSpec:
    """Decode a spec, raising `ProtocolError` if it exceeds a limit of `core.specs`."""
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
    """Decode an image-order override. None means that the package version decides."""
    return text if text in get_args(ImageOrder) else None  # type: ignore[return-value]
