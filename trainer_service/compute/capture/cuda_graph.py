"""The GPU backend: a step as one CUDA graph, which launches all of its kernels at once."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.compute.capture.flat_step import CapturedStep, FlatStep

_HEADROOM = 1.25  # An update takes all ready steps, so the length of its data varies.
_WARM_UP_STEPS = 3
_capture_lock = threading.Lock()  # torch allows a process one capture at a time.


def capture_kernels(run: Callable[[], Tensor], undo: Callable[[], None]) -> Callable[[], Tensor]:
    """Capture the kernels that a function launches.

    Args:
        run: Launches the kernels, always on the same memory.
        undo: Reverts the warm-up runs that cuBLAS and cuDNN need before a capture.

    Returns:
        A function that launches the kernels again. Each call overwrites the previous result.
    """
    current = torch.cuda.current_stream()
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(current)
    try:
        with _capture_lock, torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                run()
            undo()
            # Thread-local, because other behaviours keep training in their own threads.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = run()
    finally:
        current.wait_stream(stream)

    def launch() -> Tensor:
        with torch.cuda.device_of(result):
            graph.replay()
        return result

    return launch


class CudaGraph(CapturedStep):
    """Copies a step's arguments into the graph's static tensors: the data once per update."""

    def __init__(
        self,
        step: FlatStep,
        data: Sequence[Tensor],
        inputs: Sequence[Tensor],
        undo: Callable[[], None],
    ) -> None:
        self._step = step
        self._tags: list[str] = []
        self._static_inputs = [tensor.clone() for tensor in inputs]
        self._static_data = [_zeros_with_headroom(tensor) for tensor in data]
        self._loaded_data: Sequence[Tensor] | None = None
        self._load(data)
        with torch.cuda.device_of(inputs[0]):  # A new stream belongs to the current GPU.
            self._launch = capture_kernels(self._run, undo)

    @override
    def fits(self, data: Sequence[Tensor]) -> bool:
        return data is self._loaded_data or all(
            tensor.numel() <= static.numel()
            for static, tensor in zip(self._static_data, data, strict=True)
        )

    @override
    def __call__(self, data: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        self._load(data)
        for static, tensor in zip(self._static_inputs, inputs, strict=True):
            static.copy_(tensor)
        return dict(zip(self._tags, self._launch().clone(), strict=True))

    def _load(self, data: Sequence[Tensor]) -> None:
        if data is not self._loaded_data:
            for static, tensor in zip(self._static_data, data, strict=True):
                static.view(-1)[: tensor.numel()].view(tensor.shape).copy_(tensor)
            self._loaded_data = data

    def _run(self) -> Tensor:
        statistics = self._step(self._static_data, self._static_inputs)
        self._tags = list(statistics)
        return torch.stack(list(statistics.values()))


def _zeros_with_headroom(tensor: Tensor) -> Tensor:
    shape = [int(len(tensor) * _HEADROOM), *tensor.shape[1:]] if tensor.ndim else []
    return tensor.new_zeros(shape)
