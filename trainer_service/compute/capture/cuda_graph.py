"""The GPU backend: a step as one CUDA graph, which launches all of its kernels at once."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.compute.capture.flat_step import CapturedStep, FlatStep

_HEADROOM = 1.25  # An update takes all ready steps, so the length of its data varies.
_WARM_UP_STEPS = 3
_capture_lock = threading.Lock()  # torch allows a process one capture at a time.


class CudaGraphs:
    """Captures one optimizer's steps. Its graphs never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._data: _StaticData | None = None
        self._stream: torch.cuda.Stream | None = None  # cuBLAS keeps a workspace for each stream.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(
        self,
        step: FlatStep,
        data: Sequence[Tensor],
        inputs: Sequence[Tensor],
        undo: Callable[[], None],
    ) -> CapturedStep:
        if self._data is None or not self._data.fits(data):
            self._data = _StaticData(data)
        self._data.load(data)
        return _CudaGraph(step, self._data, inputs, lambda run: self.capture_kernels(run, undo))

    def capture_kernels(
        self, run: Callable[[], Tensor], undo: Callable[[], None]
    ) -> Callable[[], Tensor]:
        """Capture the kernels that a function launches on the current GPU.

        Args:
            run: Launches the kernels, always on the same memory.
            undo: Reverts the warm-up runs that cuBLAS and cuDNN need before a capture.

        Returns:
            A function that launches the kernels again. Its result is valid until any graph of
            this optimizer runs.
        """
        self._stream = self._stream or torch.cuda.Stream()
        current = torch.cuda.current_stream()
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._graphs), None)  # A pool ends with its last graph.
        pool = None if sibling is None else sibling.pool()
        self._stream.wait_stream(current)
        try:
            with _capture_lock, _without_garbage_collection(), torch.cuda.stream(self._stream):
                for _ in range(_WARM_UP_STEPS):
                    run()
                undo()
                # Thread-local, because other behaviours keep training in their own threads.
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    result = run()
        finally:
            current.wait_stream(self._stream)
        self._graphs.add(graph)

        def launch() -> Tensor:
            graph.replay()
            return result

        return launch


class _StaticData:
    """A copy of an update's data, at the fixed addresses that graphs read."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.tensors = [_zeros_with_headroom(tensor) for tensor in examples]
        self._loaded: Sequence[Tensor] | None = None

    def fits(self, data: Sequence[Tensor]) -> bool:
        return data is self._loaded or all(
            tensor.shape[1:] == static.shape[1:] and tensor.numel() <= static.numel()
            for static, tensor in zip(self.tensors, data, strict=True)
        )

    def load(self, data: Sequence[Tensor]) -> None:
        """Copy the data in, unless an earlier step of the same update has done so."""
        if data is not self._loaded:
            for static, tensor in zip(self.tensors, data, strict=True):
                filled = static[: len(tensor)] if tensor.ndim else static
                filled.copy_(tensor)
            self._loaded = data


class _CudaGraph(CapturedStep):
    """One shape of minibatch. A call copies the step's arguments to where the graph reads them."""

    def __init__(
        self,
        step: FlatStep,
        data: _StaticData,
        inputs: Sequence[Tensor],
        capture_kernels: Callable[[Callable[[], Tensor]], Callable[[], Tensor]],
    ) -> None:
        self._data = data
        self._inputs = [tensor.clone() for tensor in inputs]
        self._tags: list[str] = []

        def run() -> Tensor:
            statistics = step(data.tensors, self._inputs)
            self._tags = list(statistics)
            return torch.stack(list(statistics.values()))

        self._launch = capture_kernels(run)

    @override
    def fits(self, data: Sequence[Tensor]) -> bool:
        return self._data.fits(data)

    @override
    def __call__(self, data: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        self._data.load(data)
        torch._foreach_copy_(self._inputs, list(inputs))
        return dict(zip(self._tags, self._launch().clone(), strict=True))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection could free an older graph, and CUDA would then abandon the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _zeros_with_headroom(tensor: Tensor) -> Tensor:
    shape = [int(len(tensor) * _HEADROOM), *tensor.shape[1:]] if tensor.ndim else []
    return tensor.new_zeros(shape)
