"""`Policy.act` as an ONNX graph, with which a worker acts faster, and without torch."""

from collections.abc import Mapping

import torch
from onnx import StringStringEntryProto, TensorProto
from torch import Tensor

from trainer_service.core.protocol import ActingGraph
from trainer_service.policy.export.tracing import WEIGHTS_PREFIX, example_input, trace
from trainer_service.policy.policy import Policy

_OPSET = 17


def act(policy: Policy, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Run `Policy.act` with named inputs and outputs.

    Args:
        inputs: `obs_i` for each sensor, `action_mask`, `memory`, and `<kind>_noise` for each kind
            of action.

    Returns:
        The policy's columns of a fragment, `<kind>_for_unity` for each kind of action, and
        `next_memory` if the policy has memory.
    """
    observations = [inputs[f"obs_{i}"] for i in range(len(policy.spec.observations))]
    noise = {kind: inputs[f"{kind}_noise"] for kind in policy.heads}
    output = policy.act(observations, inputs["action_mask"], inputs["memory"], noise)
    for_unity = {f"{kind}_for_unity": actions for kind, actions in output.for_unity.items()}
    memory = {"next_memory": output.memory} if policy.settings.memory else {}
    return {**output.raw, "log_probs": output.log_probs, **for_unity, **memory}


def build_acting_graph(policy: Policy) -> ActingGraph:
    """Trace `act`. The graph holds no weights, so it serves for every version of the policy."""
    actions = policy.spec.actions
    examples = {
        f"obs_{i}": example_input(sensor.shape, torch.uint8 if sensor.is_8_bit else torch.float32)
        for i, sensor in enumerate(policy.spec.observations)
    }
    widths = {
        "action_mask": actions.choices,
        "memory": policy.settings.memory_size,
        "continuous_noise": actions.continuous_size,
        "discrete_noise": actions.choices,
    }
    examples |= {name: example_input([width]) for name, width in widths.items()}
    model = trace(policy, act, examples, opset=_OPSET, with_weights=False)

    # The weights were traced as inputs. They become initializers, whose values a worker supplies.
    graph = model.graph
    for node in graph.node:
        node.input[:] = [name.removeprefix(WEIGHTS_PREFIX) for name in node.input]
    used = {name for node in graph.node for name in node.input}
    for port in list(graph.input):
        if port.name in examples:
            continue
        graph.input.remove(port)
        name = port.name.removeprefix(WEIGHTS_PREFIX)
        if name in used:
            graph.initializer.add(
                name=name,
                dims=[axis.dim_value for axis in port.type.tensor_type.shape.dim],
                data_type=port.type.tensor_type.elem_type,
                data_location=TensorProto.EXTERNAL,
                external_data=[StringStringEntryProto(key="location", value="weights")],
            )
    return ActingGraph(model.SerializeToString(), tuple(each.name for each in graph.initializer))
