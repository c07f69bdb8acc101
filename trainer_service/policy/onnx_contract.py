"""What Unity's model loader expects of an ONNX file."""

from typing import NamedTuple

import onnx
from onnx import TensorProto, helper

from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.tracing import BATCH

OPSET = 9  # The only one known to load in Barracuda; Sentis and Inference Engine take 7 to 15.
IR_VERSION = 4  # The format that came with opset 9.
MODEL_VERSION = 3

# Found in models that ML-Agents itself exports, and so imported by every Unity version.
SAFE_OPERATORS = frozenset(
    "Add ArgMax Cast Clip Concat Constant Div Exp Gemm Identity Less Log LSTM MatMul Mul "  # noqa: SIM905
    "Multinomial Pow RandomNormalLike ReduceMean ReduceSum Reshape Sigmoid Slice Softmax Sqrt "
    "Squeeze Sub Transpose".split()
)


class ContractError(Exception):
    """A model is not as Unity expects it."""


class Port(NamedTuple):
    """An input or an output of the graph."""

    name: str
    shape: tuple[int | str, ...]
    element_type: int = TensorProto.FLOAT

    def declaration(self) -> onnx.ValueInfoProto:
        """Describe it as the file does."""
        return helper.make_tensor_value_info(self.name, self.element_type, self.shape)


def inputs(spec: BehaviorSpec) -> list[Port]:
    """List what Unity feeds to a model.

    Args:
        spec: The model's behaviour.
    """
    ports = [Port(f"obs_{i}", (BATCH, *s.shape)) for i, s in enumerate(spec.observations)]
    if spec.actions.branches:
        ports.append(Port("action_masks", (BATCH, spec.actions.choices)))
    return ports


def outputs(spec: BehaviorSpec) -> list[Port]:
    """List what Unity reads from a model, in ML-Agents' order.

    Args:
        spec: The model's behaviour.
    """
    ports = [Port("version_number", (1,)), Port("memory_size", (1,))]
    if size := spec.actions.continuous_size:
        ports += [
            Port("continuous_actions", (BATCH, size)),
            Port("continuous_action_output_shape", (1,)),
            Port("deterministic_continuous_actions", (BATCH, size)),
        ]
    if branches := spec.actions.branches:
        ports += [
            Port("discrete_actions", (BATCH, branches), TensorProto.INT64),
            Port("discrete_action_output_shape", (1, branches)),
            Port("deterministic_discrete_actions", (BATCH, branches), TensorProto.INT64),
        ]
    return ports


def constants(spec: BehaviorSpec) -> dict[str, tuple[int, ...]]:
    """Give the values of the outputs that describe the model, by name.

    Args:
        spec: The model's behaviour.
    """
    return {
        "version_number": (MODEL_VERSION,),
        "memory_size": (0,),
        "continuous_action_output_shape": (spec.actions.continuous_size,),
        "discrete_action_output_shape": spec.actions.branch_sizes,
    }


def check(model: onnx.ModelProto, spec: BehaviorSpec) -> None:
    """Make sure that a model is valid ONNX and keeps to the contract.

    Args:
        model: What came out of the exporter, which has been known to ignore its options.
        spec: The model's behaviour.

    Raises:
        ContractError: It does not.
    """
    opsets = [(opset.domain, opset.version) for opset in model.opset_import]
    if opsets != [("", OPSET)]:
        raise ContractError(f"the model uses the opsets {opsets}, not {OPSET}")
    if unsafe := {node.op_type for node in model.graph.node} - SAFE_OPERATORS:
        raise ContractError(f"Unity may not import the operators {', '.join(sorted(unsafe))}")
    for found, ports in ((model.graph.input, inputs(spec)), (model.graph.output, outputs(spec))):
        if list(found) != [port.declaration() for port in ports]:
            described = ", ".join(map(helper.printable_value_info, found))
            raise ContractError(f"the model declares {described}; Unity expects {ports}")
    # The full check infers every type and shape, and compares them with those declared.
    onnx.checker.check_model(model, full_check=True)
