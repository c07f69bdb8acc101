"""A policy as the ONNX file that Unity loads."""

from collections.abc import Mapping
from functools import partial

import torch
from onnx import checker, helper
from torch import Tensor

from trainer_service import TORCH_REQUIREMENT, __version__
from trainer_service.config.network import PolicySettings
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import ActionSpec, BehaviorSpec, ObservationSpec
from trainer_service.core.unity_package import InferenceEngine
from trainer_service.policy.export import barracuda
from trainer_service.policy.export.contract import IR_VERSION, OPSET, Contract
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.policy.export.tracing import example_input, trace
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy


def export_onnx(
    policy: Policy, engine: InferenceEngine | None = None, info: ModelInfo | None = None
) -> bytes:
    """Trace a policy into one self-contained file, and check it against Unity's contract.

    Args:
        policy: On any device. It must not change during the call.
        engine: The inference engine to export for. The default is that of the Unity package that
            the policy was trained with.
        info: Metadata from the run, such as the step and the score. Its `has_mean_actions` decides
            whether the usual output of continuous actions is a sample.
    """
    info = info or ModelInfo()
    act = partial(_act_in_unity, has_mean_actions=bool(info.has_mean_actions))
    contract = Contract(policy.spec, policy.settings.memory_size)
    examples = {port.name: example_input([*map(int, port.shape[1:])]) for port in contract.inputs}
    model = trace(policy, act, examples, opset=OPSET, with_weights=True)

    # Unity reads the constants with all-zero inputs, or from the weights, so they are not traced.
    graph = model.graph
    constants = contract.constants
    for port in contract.outputs:
        if port.name in constants:
            source = f"{port.name}.value"
            shape = [int(size) for size in port.shape]
            graph.initializer.append(
                helper.make_tensor(source, port.element_type, shape, constants[port.name])
            )
            graph.node.append(helper.make_node("Identity", [source], [port.name], port.name))
    del graph.output[:]
    graph.output.extend(port.declaration() for port in contract.outputs)
    model.ir_version = IR_VERSION
    model.producer_name = "corral"
    model.producer_version = __version__

    contract.check(model)
    if (engine or policy.spec.package.engine) == "barracuda":
        barracuda.adapt_graph(graph, policy.spec)
        checker.check_model(model, full_check=True)
    spec = policy.spec
    own = {"behavior": spec.name, "sensor_names": spec.sensor_names, "corral_version": __version__}
    info.model_copy(update=own).write_to(model)
    serialized: bytes = model.SerializeToString()
    return serialized


def check_exporter() -> None:
    """Export a tiny policy, so that a torch without the old exporter fails before any training.

    Raises:
        CorralError: This torch cannot write a model for Unity.
    """
    spec = BehaviorSpec("Check", (ObservationSpec("", (1,)),), ActionSpec(1))
    try:
        with seeded(0):
            export_onnx(Policy(spec, PolicySettings(hidden_units=1, num_layers=0)))
    except Exception as error:
        raise CorralError(
            f"torch {torch.__version__} cannot write the ONNX opset {OPSET} that Unity reads: "
            f'{error!r}. Install one that can: pip install "{TORCH_REQUIREMENT}"'
        ) from None


def _act_in_unity(
    policy: Policy, inputs: Mapping[str, Tensor], *, has_mean_actions: bool
) -> dict[str, Tensor]:
    observations = [inputs[f"obs_{i}"] for i in range(len(policy.spec.observations))]
    # A policy without discrete branches reads no mask, and one without an LSTM reads no memory.
    action_mask = inputs.get("action_masks")
    memory = inputs.get("recurrent_in")
    distributions, memory = policy(observations, action_mask, memory)
    outputs = {}
    if size := policy.settings.memory_size:
        outputs["recurrent_out"] = memory.reshape(-1, 1, size)
    for kind, distribution in distributions.items():
        takes_mean = has_mean_actions and kind == "continuous"
        usual = distribution.mode() if takes_mean else distribution.sample()
        outputs[f"{kind}_actions"] = distribution.for_unity(usual)
        outputs[f"deterministic_{kind}_actions"] = distribution.for_unity(distribution.mode())
    return outputs
