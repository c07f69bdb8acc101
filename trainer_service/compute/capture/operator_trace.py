"""Tracing the operators that a function runs, backward pass included.

torch's own `make_fx` does that too, but first imports the compiler, which takes over a second.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override


def trace_operators(run: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Run a function once, and return a module that runs the same operators on other arguments.

    Tensors that the function uses besides its arguments, such as weights, are shared with the
    module. The module switches grad mode where the function did, and does not restore the mode.
    """
    examples = [each.detach() for each in examples]  # In case one tensor is passed twice.
    with _OperatorTracer(examples) as tracer:
        results = run(*examples)
    tracer.graph.output([tracer.node_of(result) for result in results])
    return fx.GraphModule(tracer.external_tensors, tracer.graph)


class _OperatorTracer(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.external_tensors = fx.Graph(), nn.Module()
        self._is_grad_enabled: bool | None = None
        # Holding on to the tensors keeps their ids from being reused.
        self._nodes_by_id = {
            id(tensor): (tensor, self.graph.placeholder(f"argument_{index}"))
            for index, tensor in enumerate(arguments)
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # In order to skip dynamo, torch would import it.

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view and id(args[0]) not in self._nodes_by_id:
            return result  # A view of a weight stays valid, and need not be recomputed.
        if func is torch.ops.aten.detach.default:
            self._register(result, self.node_of(args[0]))
        else:
            self._record_grad_mode()
            nodes = fx.node.map_aggregate((args, kwargs), self.node_of)
            self._register(result, self.graph.call_function(func, *nodes))
        return result

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._nodes_by_id:
            return self._nodes_by_id[id(value)][1]
        name = f"external_{len(self.graph.nodes)}"
        self.external_tensors.register_buffer(
            name, value.detach()
        )  # The gradients are in the graph.
        return self.graph.get_attr(name)

    def _record_grad_mode(self) -> None:
        """Record grad mode, by which oneDNN chooses between LSTM kernels that round differently."""
        if self._is_grad_enabled != (is_enabled := torch.is_grad_enabled()):
            self._is_grad_enabled = is_enabled
            self.graph.call_function(torch.ops.aten.set_grad_enabled.default, (is_enabled,))

    def _register(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes_by_id[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                if part is not None:
                    self._register(part, self.graph.call_function(getitem, (node, index)))
