"""Tracing the operators that a function runs, backward pass included, as a graph of torch's JIT.

The graph is built node by node. TorchScript's compiler is several times slower, and has to
parse Python, which it cannot do for every release.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override

from trainer_service.compute.capture.flat_step import DynamicShapeError

_jit: Any = torch._C
_MEMORY_FORMATS = torch.contiguous_format, torch.preserve_format, torch.channels_last  # as numbered


def trace_operators(
    run: Callable[..., list[Tensor]], examples: Sequence[Tensor]
) -> tuple[Any, list[Tensor]]:
    """Run a function once, and record its operators and its changes of grad mode.

    Returns:
        The graph, and the other tensors that the function has used, such as weights. The graph's
        inputs are the function's arguments and then those tensors.

    Raises:
        DynamicShapeError: Python, or the shape of a tensor, depends on the arguments' values.
    """
    examples = [each.detach() for each in examples]  # In case one tensor is passed twice.
    with _OperatorTracer(examples) as tracer:
        results = run(*examples)
    tracer.graph.registerOutput(tracer.value_of(results, _jit.ListType.ofTensors()))
    return tracer.graph, tracer.external_tensors


class _OperatorTracer(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = _jit.Graph()
        self.external_tensors: list[Tensor] = []
        self._is_grad_enabled: bool | None = None
        # Holding on to the tensors keeps their ids from being reused.
        self._values_by_id = {id(each): (each, self.graph.addInput()) for each in arguments}
        self._externals_by_id: dict[int, tuple[Tensor, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # In order to skip dynamo, torch would import it.

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _depends_on_values(func, args):
            raise DynamicShapeError
        result = func(*args, **(kwargs or {}))
        if func.is_view and id(args[0]) not in self._values_by_id:
            return result  # A view of a weight stays valid, and need not be recomputed.
        if func is torch.ops.aten.detach.default:
            self._register(result, self.value_of(args[0]))
            return result
        # By grad mode, oneDNN chooses between LSTM kernels that round differently.
        is_enabled = torch.is_grad_enabled()
        if self._is_grad_enabled != is_enabled:
            self._is_grad_enabled = is_enabled
            self._add_node("aten::set_grad_enabled", [self.value_of(is_enabled)], [])
        schema = func._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False))
        given |= kwargs or {}
        inputs = [
            self.value_of(given.get(a.name, a.default_value), a.type) for a in schema.arguments
        ]
        outputs = self._add_node(schema.name, inputs, [each.type for each in schema.returns])
        parts = [result] if len(outputs) == 1 else result
        for part, output in zip(parts or (), outputs, strict=True):
            self._register(part, output)
        return result

    def value_of(self, argument: Any, declared_type: Any = None) -> Any:
        """Return an argument's value in the graph. A list needs its type, since it may be empty."""
        if isinstance(argument, Tensor):
            known = self._values_by_id.get(id(argument)) or self._externals_by_id.get(id(argument))
            if known is None:
                self.external_tensors.append(argument.detach())
                known = argument, self.graph.addInput()
                self._externals_by_id[id(argument)] = known
            return known[1]
        if isinstance(argument, list | tuple):
            if isinstance(declared_type, _jit.OptionalType):
                declared_type = declared_type.getElementType()
            items = list(map(self.value_of, argument))
            return self._add_node("prim::ListConstruct", items, [declared_type])[0]
        if isinstance(argument, torch.memory_format):
            argument = _MEMORY_FORMATS.index(argument)
        return self.graph.insertConstant(argument)

    def _add_node(self, name: str, inputs: Sequence[Any], output_types: Sequence[Any]) -> list[Any]:
        node = self.graph.insertNode(self.graph.create(name, inputs, len(output_types)))
        return [out.setType(kind) for out, kind in zip(node.outputs(), output_types, strict=True)]

    def _register(self, result: Any, value: Any) -> None:
        if isinstance(result, Tensor):
            self._values_by_id[id(result)] = result, value
        elif isinstance(result, tuple | list):
            parts = self._add_node(
                "prim::ListUnpack", [value], [_jit.TensorType.get()] * len(result)
            )
            for part, part_value in zip(result, parts, strict=True):
                self._register(part, part_value)


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # It is tagged only for the sake of masks.
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(
        func.tags
    )
