"""Recording a gradient step once and replaying it, since small networks are bound by dispatch."""

import logging
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from trainer_service.compute.capture.cuda_graph import CudaGraph
from trainer_service.compute.capture.step import CaptureBackend, CapturedStep, GradientStep, Tensors
from trainer_service.compute.capture.torchscript import TracedGraph

log = logging.getLogger(__name__)

RECORDERS: Mapping[str, CaptureBackend] = {"cpu": TracedGraph, "cuda": CudaGraph}
"""By the type of device."""

_MOST_SHAPES, _MOST_CUDA_SHAPES = 16, 2  # Each CUDA graph has a copy of the tables.
_TOLERANCE = 1e-2  # of a step's change, since a GPU adds up in no fixed order


class StepCapturer:
    """Keeps a recording for each shape of minibatch, and trusts none before it has checked it."""

    def __init__(
        self, recorder: CaptureBackend | None, state: Callable[[], Mapping[str, Tensor]], name: str
    ) -> None:
        """Record nothing yet.

        Args:
            recorder: None to run every step eagerly.
            state: Gives all the tensors that a step may change.
            name: The behaviour's, for a warning.
        """
        self._recorder, self._state, self._name = recorder, state, name
        self._most_shapes = _MOST_CUDA_SHAPES if recorder is CudaGraph else _MOST_SHAPES
        self._replays: dict[Hashable, CapturedStep] = {}

    def run(
        self, step: GradientStep, shape: Hashable | None, tables: Tensors, hand: Tensors
    ) -> Tensors:
        """Take one step.

        Args:
            step: Its eager definition.
            shape: The same for any two calls that could share a recording, or None for one that is
                too unusual to be worth recording.
            tables: As for `GradientStep`.
            hand: The same.
        """
        if shape in self._replays and not self._replays[shape].fits(tables):
            del self._replays[shape]
        is_new = shape is not None and shape not in self._replays
        if is_new and self._recorder is not None and len(self._replays) < self._most_shapes:
            self._record(self._recorder, step, shape, tables, hand)
        return self._replays.get(shape, step)(tables, hand)

    def _record(
        self,
        recorder: CaptureBackend,
        step: GradientStep,
        shape: Hashable,
        tables: Tensors,
        hand: Tensors,
    ) -> None:
        state = list(self._state().values())
        before = [tensor.detach().clone() for tensor in state]

        def undo() -> None:
            with torch.no_grad():
                for tensor, original in zip(state, before, strict=True):
                    tensor.copy_(original)

        def try_out(candidate: GradientStep) -> list[Tensor]:
            statistics = torch.stack(list(candidate(tables, hand).values()))
            changes = [now.detach() - then for now, then in zip(state, before, strict=True)]
            undo()
            return [statistics, *changes]

        expected = try_out(step)
        if not all(result.isfinite().all() for result in expected):
            return  # Nothing could be checked against it. This update will be rolled back.
        try:
            replay = recorder(step, tables, hand, undo)
            _compare(try_out(replay), expected)
        except Exception as error:
            undo()
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s trains without a captured step, which is slower: %s", self._name, cause)
            log.debug("The capture failed here.", exc_info=True)
            self._recorder = None
        else:
            self._replays[shape] = replay


def _compare(found: list[Tensor], expected: list[Tensor]) -> None:
    pairs = [(a.double(), b.double()) for a, b in zip(found, expected, strict=True)]
    sizes = torch.stack([torch.stack([(a - b).norm(), a.norm(), b.norm()]) for a, b in pairs]).cpu()
    difference, found_size, expected_size = sizes.T
    # Adam makes a whole step of a gradient that is only rounding error, so a few tensors may
    # differ. The statistics, which come first, may not.
    differs = difference > _TOLERANCE * expected_size
    is_broken = ~found_size.isfinite() | ((found_size == 0) & (expected_size > 1e-6))
    if differs[0] or differs.float().mean() > 0.1 or is_broken.any():
        raise ValueError("its results differ from those of the eager step")
