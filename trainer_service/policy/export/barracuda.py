"""Adapting a model for Sentis to Barracuda, the inference engine of packages 2.0 to 2.3.

Barracuda stores an input of [B, E, F] with the E axis last, but a sensor fills it by flat index.
So the graph receives that sensor's values shuffled, and must reorder them. Barracuda also reads an
input of size 0 as size 1, and then throws, so the graph must have no empty input.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trainer_service.core.arrays import Array
from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import InferenceEngine

_SWAP_AXES = [0, 2, 1]


def adapt_graph(graph: onnx.GraphProto, spec: BehaviorSpec) -> None:
    """Turn a graph for Sentis, with an input for each sensor, into one for Barracuda, in place."""
    for index, sensor in enumerate(spec.observations):
        if sensor.size == 0:
            _remove_input(graph, f"obs_{index}")
        elif len(sensor.shape) == 2:
            _unshuffle_input(graph, f"obs_{index}", sensor.shape)


def shuffled_inputs(graph: onnx.GraphProto) -> set[str]:
    """Return the inputs that a graph from corral or ML-Agents expects in Barracuda's order."""
    return {
        node.input[0]
        for node in graph.node
        if node.op_type == "Transpose"
        and node.input[0].startswith("obs_")
        and any(attribute.ints == _SWAP_AXES for attribute in node.attribute)
    }


def required_engine(graph: onnx.GraphProto) -> InferenceEngine | None:
    """Return the only engine that runs a graph correctly, or None if both engines do."""
    if shuffled_inputs(graph):
        return "barracuda"
    for port in graph.input:
        shape = [axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]]
        if port.name.startswith("obs_") and (len(shape) == 2 or shape == [0]):
            return "sentis"
    return None


def shuffle(readings: Array) -> Array:
    """Reorder a sensor's readings, [B, E, F], as Barracuda passes them to the graph."""
    batch, entities, features = readings.shape
    return np.ascontiguousarray(readings.reshape(batch, features, entities).transpose(_SWAP_AXES))


def _remove_input(graph: onnx.GraphProto, name: str) -> None:
    graph.input.remove(next(port for port in graph.input if port.name == name))
    for node in graph.node:
        if name in node.input:  # An empty vector is only ever an input of Concat.
            node.input.remove(name)


def _unshuffle_input(graph: onnx.GraphProto, name: str, shape: tuple[int, ...]) -> None:
    swapped = f"{name}.swapped"
    target = f"{name}.shape"
    restored = f"{name}.restored"
    for node in graph.node:
        node.input[:] = [restored if each == name else each for each in node.input]
    sizes = numpy_helper.from_array(np.array([-1, *shape], np.int64))
    nodes = [
        helper.make_node("Transpose", [name], [swapped], swapped, perm=_SWAP_AXES),
        helper.make_node("Constant", [], [target], target, value=sizes),
        helper.make_node("Reshape", [swapped, target], [restored], restored),
    ]
    for position, node in enumerate(nodes):
        graph.node.insert(position, node)
