"""Tracing a policy's computation to an ONNX graph."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import onnx
import torch
from torch import Tensor, nn

from trainer_service.policy.layers import seeded
from trainer_service.policy.policy import Policy

BATCH = "batch"
WEIGHTS_PREFIX = "policy."

Computation = Callable[[Policy, Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Takes a policy and named inputs, and gives named outputs."""


def example_input(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Make an input to trace with. `shape` lacks the batch axis, and the graph fixes `dtype`."""
    return torch.ones(2, *shape, dtype=dtype)


def trace(
    policy: Policy,
    compute: Computation,
    examples: Mapping[str, Tensor],
    *,
    opset: int,
    with_weights: bool,
) -> onnx.ModelProto:
    """Trace `compute` to a graph whose inputs and outputs all have a dynamic batch axis.

    Args:
        policy: On any device. It must not change during the call.
        examples: Inputs by name, from `example_input`. The graph omits those that are not used.
        with_weights: If false, the policy's tensors become inputs, each named `WEIGHTS_PREFIX` plus
            its key in the state dictionary.
    """
    file = io.BytesIO()
    # Tracing consumes random numbers, and only one thread may export at a time.
    with seeded(0), warnings.catch_warnings():
        on_cpu = Policy(policy.spec, policy.settings)
        on_cpu.load_weights(policy.dump_weights())
        input_names = list(examples)
        output_names = list(compute(on_cpu, examples))
        # torch's newer exporter cannot write Unity's opset, so this uses the deprecated one.
        warnings.simplefilter("ignore", DeprecationWarning)
        # The exporter also warns at every use of a size, though only the batch size varies.
        warnings.filterwarnings("ignore", "Converting a tensor to a Python")
        warnings.filterwarnings("ignore", "Exporting a model to ONNX with a batch_size other")
        torch.onnx.export(
            _Positional(on_cpu, compute, input_names),
            tuple(examples.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            export_params=with_weights,
            do_constant_folding=with_weights,
            # Otherwise tensors that happen to be equal, such as zero biases, are merged through
            # Identity nodes. Barracuda needs a layer's weights and bias to be initializers.
            keep_initializers_as_inputs=True,
            input_names=input_names,
            output_names=output_names,
            dynamic_axes={name: {0: BATCH} for name in input_names + output_names},
        )
    model = onnx.load_from_string(file.getvalue())
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [port for port in model.graph.input if port.name not in stored]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return model


class _Positional(nn.Module):
    """Adapts a computation to the exporter, which needs a module with positional tensors."""

    def __init__(self, policy: Policy, compute: Computation, input_names: Sequence[str]) -> None:
        super().__init__()
        self.policy = policy
        self._compute = compute
        self._input_names = input_names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self._input_names, inputs, strict=True))
        return tuple(self._compute(self.policy, named).values())
