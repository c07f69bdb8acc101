"""The CPU backend: a step, with its backward pass and Adam, as one TorchScript call."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch.jit._script import script  # torch 2.16 has dropped its public name.
from typing_extensions import override

from trainer_service.compute.capture.flat_step import CapturedStep, FlatStep
from trainer_service.compute.capture.fused_adam import fused_adam_step
from trainer_service.compute.capture.operator_trace import trace_operators
from trainer_service.policy.layers import seeded

_PYTHON_ADAM_STEP = torch.jit.ignore(fused_adam_step)


class TorchScriptGraph(CapturedStep):
    """Runs the same operators as the eager step did, so its results are bit-identical."""

    def __init__(
        self,
        step: FlatStep,
        data: Sequence[Tensor],
        inputs: Sequence[Tensor],
        undo: Callable[[], None],
    ) -> None:
        def positional_step(*tensors: Tensor) -> list[Tensor]:
            statistics = step(tensors[: len(data)], tensors[len(data) :])
            self._tags = list(statistics)
            return list(statistics.values())

        # The lock in `seeded` also keeps an ONNX export from using TorchScript at the same time.
        with seeded(0), warnings.catch_warnings(action="ignore"):
            graph = trace_operators(positional_step, [*data, *inputs])
            undo()
            self._run = script(_for_torchscript(graph)).forward

    @override
    def __call__(self, data: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        # TorchScript's fusers would change the rounding, and the graph does not restore grad mode.
        with torch.enable_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return dict(zip(self._tags, self._run(*data, *inputs), strict=True))


def _for_torchscript(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.nodes:
        if str(node.target) == "aten._fused_adam_.tensor_lr":
            # TorchScript does not see that this operator mutates its lists of tensors, and would
            # drop it and the whole backward pass as dead code. A Python call is never dropped.
            tensors = [tensor for tensor_list in node.args for tensor in tensor_list]
            node.target = _PYTHON_ADAM_STEP
            node.args, node.kwargs = (*tensors, node.kwargs["lr"]), {}
        elif hasattr(node.target, "overloadpacket"):
            node.target = node.target.overloadpacket
    module.recompile()
    return module
