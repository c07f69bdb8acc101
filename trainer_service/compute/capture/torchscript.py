"""A step on the CPU, with its backward pass and Adam, as one call that leaves Python."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, fx

from trainer_service.compute.adam import descend
from trainer_service.compute.capture.operator_trace import tape
from trainer_service.compute.capture.step import CapturedStep, GradientStep, Tensors
from trainer_service.policy.layers import seeded

_DESCEND = torch.jit.ignore(descend)


class TracedGraph(CapturedStep):
    """Replays the operators that the eager step ran, so its results are the same to the bit."""

    def __init__(
        self, step: GradientStep, tables: Tensors, hand: Tensors, undo: Callable[[], None]
    ) -> None:
        """Trace.

        Args:
            step: It is run once.
            tables: Example arguments.
            hand: The same.
            undo: Takes that run back.
        """

        def positional(*tensors: Tensor) -> list[Tensor]:
            own_tables = dict(zip(tables, tensors[: len(tables)], strict=True))
            statistics = step(own_tables, dict(zip(hand, tensors[len(tables) :], strict=True)))
            self._tags = list(statistics)
            return list(statistics.values())

        # The lock of `seeded` also keeps an export from using TorchScript at the same time.
        with seeded(0), warnings.catch_warnings(action="ignore"):
            graph = tape(positional, [*tables.values(), *hand.values()])
            undo()
            self._run = torch.jit.script(_for_torchscript(graph)).forward

    def __call__(self, tables: Tensors, hand: Tensors, /) -> Tensors:
        """Do as `GradientStep` says.

        Args:
            tables: With the keys of the example, in their order.
            hand: The same, and with its shapes.
        """
        # Its fusers would change the rounding, and it does not put gradient mode back.
        with torch.enable_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return dict(zip(self._tags, self._run(*tables.values(), *hand.values()), strict=True))


def _for_torchscript(module: fx.GraphModule) -> fx.GraphModule:
    for node in module.graph.nodes:
        if node.target is torch.ops.aten._fused_adam_.tensor_lr:
            # TorchScript does not see that this changes the tensors in its lists, and would drop it
            # as dead code, with the whole backward pass. It never drops a call to Python.
            tensors = [tensor for listed in node.args for tensor in listed]
            node.target, node.args, node.kwargs = _DESCEND, (*tensors, node.kwargs["lr"]), {}
        elif hasattr(node.target, "overloadpacket"):
            node.target = node.target.overloadpacket
    module.recompile()
    return module
