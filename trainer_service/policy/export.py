"""A policy as the ONNX file that Unity loads."""

import io
import warnings
from importlib.metadata import version

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from trainer_service.policy import onnx_contract as contract
from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy


def export_onnx(policy: Policy) -> bytes:
    """Trace a policy into one self-contained file, and check it against Unity's contract.

    Args:
        policy: On any device. It must not change during the call.
    """
    spec = policy.spec
    with seeded(0):  # Tracing draws random numbers, and only one thread may export at a time.
        on_cpu = Policy(spec, policy.settings)
        on_cpu.load_weights(policy.dump_weights())
        model = _trace(on_cpu)

    # Unity reads these with all-zero inputs, or among the weights, so they are not traced.
    graph, constants = model.graph, contract.constants(spec)
    for port in contract.outputs(spec):
        if port.name in constants:
            source = f"{port.name}.value"
            shape = [int(size) for size in port.shape]
            graph.initializer.append(
                helper.make_tensor(source, port.element_type, shape, constants[port.name])
            )
            graph.node.append(helper.make_node("Identity", [source], [port.name], port.name))
    del graph.output[:]
    graph.output.extend(port.declaration() for port in contract.outputs(spec))
    model.ir_version = contract.IR_VERSION
    model.producer_name, model.producer_version = "corral", version("corral")

    contract.check(model, spec)
    serialized: bytes = model.SerializeToString()
    return serialized


class _UnityView(nn.Module):
    """A policy that takes and gives flat tensors: a sample and the mode for each kind of action."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.output_names = [
            f"{prefix}{kind}_actions" for kind in policy.heads for prefix in ("", "deterministic_")
        ]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # With no discrete branch there is no mask, and nothing reads the last input as one.
        observations, action_mask = inputs[: len(self.policy.spec.observations)], inputs[-1]
        return tuple(
            distribution.for_unity(raw)
            for distribution in self.policy(observations, action_mask).values()
            for raw in (distribution.sample(), distribution.mode())
        )


def _trace(policy: Policy) -> onnx.ModelProto:
    view, ports, file = _UnityView(policy), contract.inputs(policy.spec), io.BytesIO()
    input_names = [port.name for port in ports]
    with warnings.catch_warnings():
        # torch's newer exporter cannot write opset 9, so this uses the deprecated one.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            view,
            tuple(torch.ones(1, *map(int, port.shape[1:])) for port in ports),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=contract.OPSET,
            input_names=input_names,
            output_names=view.output_names,
            dynamic_axes={name: {0: contract.BATCH} for name in input_names + view.output_names},
        )
    return onnx.load_from_string(file.getvalue())
