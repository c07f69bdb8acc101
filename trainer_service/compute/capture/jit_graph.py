"""The CPU backend: a step, with its backward pass and Adam, as one call of torch's interpreter.

That call releases Python's lock, so the learner's other threads do not slow the step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.compute.capture.flat_step import CapturedStep, FlatStep
from trainer_service.compute.capture.operator_trace import trace_operators

_jit: Any = torch._C


class JitGraph(CapturedStep):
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

        graph, self._external_tensors = trace_operators(positional_step, [*data, *inputs])
        undo()
        self._run = _jit._create_function_from_graph("step", graph)

    @override
    def __call__(self, data: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        arguments = [*data, *inputs, *self._external_tensors]
        # torch takes Python's lock whenever a tensor that Python knows loses its last other
        # reference, as each argument would in mid-step. So this list keeps one until the end.
        references = _jit.ScriptList(arguments)
        with (
            torch.enable_grad(),  # The graph does not restore grad mode.
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]  # Fusers round.
            _jit._AutoDispatchBelowADInplaceOrView(),  # The gradients are in the graph.
        ):
            statistics = self._run(*arguments)
        del references
        return dict(zip(self._tags, statistics, strict=True))
