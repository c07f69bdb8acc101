"""Whether an exported model, of corral or of ML-Agents, fits a behaviour."""

from collections.abc import Iterable
from pathlib import Path

import onnx

from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec


def input_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Return the shape of each input by name, without the batch axis."""
    weights = {tensor.name for tensor in graph.initializer}
    return _shapes(port for port in graph.input if port.name not in weights)


def check_fit(graph: onnx.GraphProto, spec: BehaviorSpec, path: Path) -> None:
    """Raise `CorralError` if the shapes that a graph declares are not the behaviour's."""
    taken = input_shapes(graph)
    taken.pop("recurrent_in", None)
    given = {  # A model for Barracuda omits the inputs of empty sensors.
        f"obs_{i}": list(sensor.shape)
        for i, sensor in enumerate(spec.observations)
        if sensor.size or f"obs_{i}" in taken
    }
    if spec.actions.branches:
        given["action_masks"] = [spec.actions.choices]
    if taken != given:
        raise CorralError(f"{path} takes {taken}, and {spec.name!r} gives {given}.")
    outputs = _shapes(graph.output)
    widths = {"continuous": spec.actions.continuous_size, "discrete": spec.actions.branches}
    for kind, width in widths.items():
        shape = outputs.get(f"{kind}_actions")
        is_other_width = shape not in (None, [], [0], [width])  # 0 is a size that is not declared.
        if is_other_width or (shape is None) != (width == 0):
            raise CorralError(
                f"{path} does not give the {spec.actions.describe()} of {spec.name!r}."
            )


def _shapes(ports: Iterable[onnx.ValueInfoProto]) -> dict[str, list[int]]:
    return {
        port.name: [axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]]
        for port in ports
    }
