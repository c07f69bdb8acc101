"""What Unity's model loader expects of an ONNX file."""

from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.export.tracing import BATCH

OPSET = 9  # The only opset known to load in Barracuda. Every Sentis takes it too.
IR_VERSION = 4  # The format that came with opset 9.
MODEL_VERSION = 3

# Found in models that ML-Agents itself exports, and so imported by every Unity version.
SAFE_OPERATORS = frozenset(
    "Add ArgMax Cast Clip Concat Constant Conv Div Exp Gemm Identity LeakyRelu Less Log LSTM "  # noqa: SIM905
    "MatMul MaxPool Mul Multinomial Pow RandomNormalLike ReduceMean ReduceSum Relu Reshape Sigmoid "
    "Slice Softmax Sqrt Squeeze Sub Tanh Transpose".split()
)


class ContractError(Exception):
    """A model is not as Unity expects it."""


class Port(NamedTuple):
    """An input or an output of the graph."""

    name: str
    shape: tuple[int | str, ...]
    element_type: int = TensorProto.FLOAT

    def declaration(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)


class Contract(NamedTuple):
    """The inputs, outputs and constants that Unity expects of one behaviour's model."""

    spec: BehaviorSpec
    memory_size: int

    @property
    def inputs(self) -> list[Port]:
        sensors = self.spec.observations
        actions = self.spec.actions
        ports = [Port(f"obs_{i}", (BATCH, *sensor.shape)) for i, sensor in enumerate(sensors)]
        if actions.branches:
            ports.append(Port("action_masks", (BATCH, actions.choices)))
        if self.memory_size:
            ports.append(Port("recurrent_in", (BATCH, 1, self.memory_size)))
        return ports

    @property
    def outputs(self) -> list[Port]:
        """The outputs, in ML-Agents' order."""
        ports = [Port("version_number", (1,)), Port("memory_size", (1,))]
        size = self.spec.actions.continuous_size
        if size:
            ports += [
                Port("continuous_actions", (BATCH, size)),
                Port("continuous_action_output_shape", (1,)),
                Port("deterministic_continuous_actions", (BATCH, size)),
            ]
        branches = self.spec.actions.branches
        if branches:
            ports += [
                Port("discrete_actions", (BATCH, branches), TensorProto.INT64),
                Port("discrete_action_output_shape", (1, branches)),
                Port("deterministic_discrete_actions", (BATCH, branches), TensorProto.INT64),
            ]
        if self.memory_size:
            ports.append(Port("recurrent_out", (BATCH, 1, self.memory_size)))
        return ports

    @property
    def constants(self) -> dict[str, tuple[int, ...]]:
        """The values of the constant outputs that describe the model, by name."""
        return {
            "version_number": (MODEL_VERSION,),
            "memory_size": (self.memory_size,),
            "continuous_action_output_shape": (self.spec.actions.continuous_size,),
            "discrete_action_output_shape": self.spec.actions.branch_sizes,
        }

    def check(self, model: onnx.ModelProto) -> None:
        """Check an exported model, because torch's exporter has been known to ignore its options.

        Raises:
            ContractError: The model's opset, operators, inputs or outputs break the contract.
        """
        graph = model.graph
        opsets = [(opset.domain, opset.version) for opset in model.opset_import]
        if opsets != [("", OPSET)]:
            raise ContractError(f"the model uses the opsets {opsets}, not {OPSET}")
        if unsafe := {node.op_type for node in graph.node} - SAFE_OPERATORS:
            raise ContractError(f"Unity may not import the operators {', '.join(sorted(unsafe))}")
        copies = {node.output[0] for node in graph.node if node.op_type == "Identity"}
        if inner := copies - {port.name for port in self.outputs}:
            raise ContractError(f"Barracuda mishandles the Identity node that gives {min(inner)}")
        for declared, ports in ((graph.input, self.inputs), (graph.output, self.outputs)):
            if list(declared) != [port.declaration() for port in ports]:
                described = ", ".join(map(helper.printable_value_info, declared))
                raise ContractError(f"the model declares {described}; Unity expects {ports}")
        # The full check infers every type and shape, and compares them with those declared.
        onnx.checker.check_model(model, full_check=True)
