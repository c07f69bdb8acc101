"""Writing down the operators that some code runs, backward pass included.

torch's own `make_fx` does that too, but first imports the compiler, which takes over a second.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override


def tape(run: Callable[..., list[Tensor]], examples: Sequence[Tensor]) -> fx.GraphModule:
    """Run a function once, and return a module that runs the same operators on other arguments.

    The module also switches gradient mode where the function did, and leaves it as it was last.

    Args:
        run: Any other tensor that it uses, such as a weight, is shared with the module.
        examples: Its arguments.
    """
    examples = [each.detach() for each in examples]  # In case one tensor is passed twice.
    with _Tape(examples) as recorder:
        results = run(*examples)
    recorder.graph.output([recorder.node_of(result) for result in results])
    return fx.GraphModule(recorder.outsiders, recorder.graph)


class _Tape(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.outsiders = fx.Graph(), nn.Module()
        self._is_grad_enabled: bool | None = None
        # By the tensors' ids. Keeping the tensors keeps those from being used again.
        self._computed = {
            id(tensor): (tensor, self.graph.placeholder(f"argument_{index}"))
            for index, tensor in enumerate(arguments)
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, torch would import it.

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view and id(args[0]) not in self._computed:
            return result  # A view of a weight stays good, and need not be made again.
        if func is torch.ops.aten.detach.default:
            self._note(result, self.node_of(args[0]))
        else:
            self._follow_grad_mode()
            nodes = fx.node.map_aggregate((args, kwargs), self.node_of)
            self._note(result, self.graph.call_function(func, *nodes))
        return result

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._computed:
            return self._computed[id(value)][1]
        name = f"outsider_{len(self.graph.nodes)}"
        self.outsiders.register_buffer(name, value.detach())  # The gradients are in the graph.
        return self.graph.get_attr(name)

    def _follow_grad_mode(self) -> None:
        """Keep the mode, by which oneDNN picks between two LSTM kernels that round differently."""
        if self._is_grad_enabled != (is_enabled := torch.is_grad_enabled()):
            self._is_grad_enabled = is_enabled
            self.graph.call_function(torch.ops.aten.set_grad_enabled.default, (is_enabled,))

    def _note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._computed[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                if part is not None:
                    self._note(part, self.graph.call_function(getitem, (node, index)))
