"""A step on a GPU as one CUDA graph, which launches all of its kernels at once."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from typing_extensions import override

from trainer_service.compute.capture.step import CapturedStep, GradientStep, Tensors

_HEADROOM = 1.25  # An update takes all that is ready, so its tables' lengths vary.
_WARM_UP_STEPS = 3
_one_at_a_time = threading.Lock()  # torch allows a process one capture at a time.


def record(run: Callable[[], Tensor], undo: Callable[[], None]) -> Callable[[], Tensor]:
    """Record kernels.

    Args:
        run: Launches them, always on the same memory.
        undo: Takes back the runs that cuBLAS and cuDNN need beforehand.

    Returns:
        What launches them again. Its result is overwritten by the next call.
    """
    own, stream, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(own)
    try:
        with _one_at_a_time, torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                run()
            undo()
            # Other behaviours go on training in their own threads.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = run()
    finally:
        own.wait_stream(stream)

    def replay() -> Tensor:
        with torch.cuda.device_of(result):
            graph.replay()
        return result

    return replay


class CudaGraph(CapturedStep):
    """Copies the arguments to where the graph reads them: the tables once an update."""

    def __init__(
        self, step: GradientStep, tables: Tensors, hand: Tensors, undo: Callable[[], None]
    ) -> None:
        """Record.

        Args:
            step: It is run a few times.
            tables: Example arguments.
            hand: The same.
            undo: Takes those runs back.
        """
        self._step, self._tags = step, list[str]()
        self._hand = {name: tensor.clone() for name, tensor in hand.items()}
        self._tables = {name: _with_headroom(table) for name, table in tables.items()}
        self._loaded: Tensors | None = None
        self._load(tables)
        with torch.cuda.device_of(
            next(iter(hand.values()))
        ):  # A stream belongs to the current GPU.
            self._replay = record(self._run, undo)

    @override
    def fits(self, tables: Tensors) -> bool:
        return tables is self._loaded or all(
            table.numel() <= self._tables[name].numel() for name, table in tables.items()
        )

    def __call__(self, tables: Tensors, hand: Tensors, /) -> Tensors:
        """Do as `GradientStep` says.

        Args:
            tables: They must fit.
            hand: With the keys and shapes of the example.
        """
        self._load(tables)
        for name, tensor in hand.items():
            self._hand[name].copy_(tensor)
        return dict(zip(self._tags, self._replay().clone(), strict=True))

    def _load(self, tables: Tensors) -> None:
        if tables is not self._loaded:
            for name, table in tables.items():
                self._tables[name].view(-1)[: table.numel()].view(table.shape).copy_(table)
            self._loaded = tables

    def _run(self) -> Tensor:
        statistics = self._step(self._tables, self._hand)
        self._tags = list(statistics)
        return torch.stack(list(statistics.values()))


def _with_headroom(table: Tensor) -> Tensor:
    shape = [int(len(table) * _HEADROOM), *table.shape[1:]] if table.ndim else []
    return table.new_zeros(shape)
