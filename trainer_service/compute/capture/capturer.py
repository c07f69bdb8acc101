"""Running a gradient step as a captured graph, since small networks are bound by dispatch."""

import logging
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import Tensor

from trainer_service.compute.capture.cuda_graph import CudaGraphs
from trainer_service.compute.capture.flat_step import (
    CaptureBackend,
    CapturedStep,
    DynamicShapeError,
    as_flat_step,
    flatten,
)

log = logging.getLogger(__name__)

Data = TypeVar("Data")
Inputs = TypeVarTuple("Inputs")


def _jit_graph(*arguments: Any) -> CapturedStep:
    """Import late, so that a torch without these private names only costs the capture."""
    from trainer_service.compute.capture.jit_graph import JitGraph

    return JitGraph(*arguments)


def make_backend(device: torch.device) -> CaptureBackend | None:
    """Return a backend for one capturer, or None if steps on this device cannot be captured."""
    if device.type == "cuda":
        return CudaGraphs()
    return _jit_graph if device.type == "cpu" else None


_MAX_GRAPHS = 64  # as many shapes as `MinibatchSampler` makes
_TOLERANCE = 1e-2  # relative to a step's change, since a GPU sums in no fixed order


class StepCapturer:
    """Captures a step for each shape of minibatch, and checks each capture against the eager step.

    If a capture fails or gives other results, the capturer logs a warning and captures no more.
    """

    def __init__(
        self, backend: CaptureBackend | None, state: Callable[[], Mapping[str, Tensor]], name: str
    ) -> None:
        """Start with no captured steps.

        Args:
            backend: None runs every step eagerly.
            state: Returns all the tensors that a step may change.
            name: The behaviour's name, for the warning.
        """
        self._backend = backend
        self._state = state
        self._name = name
        self._captured: dict[Hashable, CapturedStep] = {}
        self._flat_data: dict[int, list[Tensor]] = {}  # by the id of a live `data` object

    def run(
        self,
        step: Callable[[Data, *Inputs], Mapping[str, Tensor]],
        key: Hashable | None,
        data: Data,
        *inputs: *Inputs,
    ) -> Mapping[str, Tensor]:
        """Do what `step(data, *inputs)` does, through a captured graph if possible.

        Args:
            step: Changes the networks in place, and returns scalars by TensorBoard tag. It must
                not read values back from the device, or generate random numbers.
            key: Equal for calls that can share a graph: the same step, the same shapes of `inputs`,
                and the same integers among the arguments. None runs the step eagerly.
            data: A dataclass of tensors, and the same object for a whole update. The tensors'
                lengths change between updates, so the step may use a non-scalar only by indexing.
            inputs: What differs between minibatches, such as indices into `data`: tensors, or
                tuples, dictionaries and dataclasses of them.
        """
        captured = self._captured.get(key)
        if captured is not None:
            flat_data = self._flatten_once(data)
            if captured.fits(flat_data):
                return captured(flat_data, flatten(inputs))
            # All graphs read one copy of the data. Free it before the next capture.
            del captured
            self.clear()
        if key is not None and self._backend and len(self._captured) < _MAX_GRAPHS:
            self._capture(self._backend, step, key, data, inputs)
            if key in self._captured:
                return self._captured[key](self._flatten_once(data), flatten(inputs))
        return step(data, *inputs)

    def clear(self) -> None:
        """Free the captured steps, whose shapes will not recur."""
        self._captured.clear()

    def stop(self) -> None:
        self._backend = None
        self.clear()

    def _flatten_once(self, data: object) -> list[Tensor]:
        """Flatten an update's data, and cache the list for as long as the data exists."""
        if id(data) not in self._flat_data:
            weakref.finalize(data, self._flat_data.pop, id(data))
            self._flat_data[id(data)] = flatten([data])
        return self._flat_data[id(data)]

    def _capture(
        self,
        backend: CaptureBackend,
        step: Callable[..., Mapping[str, Tensor]],
        key: Hashable,
        data: object,
        inputs: tuple[Any, ...],
    ) -> None:
        """Capture and check a step, and leave the state as it was."""
        state = list(self._state().values())
        before = [tensor.detach().clone() for tensor in state]

        def undo() -> None:
            with torch.no_grad():
                for tensor, original in zip(state, before, strict=True):
                    tensor.copy_(original)

        def measure_and_undo(statistics: Mapping[str, Tensor]) -> list[Tensor]:
            results = [torch.stack(list(statistics.values()))]
            results += [now.detach() - old for now, old in zip(state, before, strict=True)]
            undo()
            return results

        expected = measure_and_undo(step(data, *inputs))
        if not all(result.isfinite().all() for result in expected):
            return  # No capture can be checked against NaN. This update will be rolled back.
        flat_data = self._flatten_once(data)
        flat_inputs = flatten(inputs)
        try:
            captured = backend(as_flat_step(step, (data, *inputs)), flat_data, flat_inputs, undo)
            _check_close(measure_and_undo(captured(flat_data, flat_inputs)), expected)
        except DynamicShapeError:  # Not a fault: attention on the CPU skips absent entities.
            undo()
            self._backend = None
        except Exception as error:
            undo()
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s trains without a captured step, which is slower: %s", self._name, cause)
            log.debug("The capture failed here.", exc_info=True)
            self._backend = None
        else:
            self._captured[key] = captured


def _check_close(actual: list[Tensor], expected: list[Tensor]) -> None:
    """Compare two steps' statistics, which come first, and their changes to each state tensor."""
    pairs = [(a.double(), b.double()) for a, b in zip(actual, expected, strict=True)]
    norms = torch.stack([torch.stack([(a - b).norm(), a.norm(), b.norm()]) for a, b in pairs]).cpu()
    difference, found_norm, expected_norm = norms.T
    # Adam scales a gradient that is only rounding error up to a full step, so a few state tensors
    # may differ. The statistics may not.
    differs = difference > _TOLERANCE * expected_norm
    is_broken = ~found_norm.isfinite() | ((found_norm == 0) & (expected_norm > 1e-6))
    if differs[0] or differs.float().mean() > 0.1 or is_broken.any():
        raise ValueError("its results differ from those of the eager step")
