"""An update's least possible time: its arithmetic, at the rate of large matrix products."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from typing_extensions import override

from trainer_service.policy.dense import Dense

_SIDES = {"cpu": 1024, "cuda": 8192}


class _FlopCounter(TorchDispatchMode):
    """torch's own counter hooks into modules, which `torch.autograd.grad` does not allow."""

    flops = 0

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        elif "_linear_pointwise" in func.name():
            self.flops += 2 * result.numel() * args[0].shape[-1]
        return result


def count_flops(run: Callable[[], object]) -> int:
    """Count a function's matrix products and convolutions on the CPU, backward passes included."""
    # oneDNN's LSTM is one operator, which would hide its products.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _FlopCounter() as counter:  # type: ignore[no-untyped-call]
        run()
    return int(counter.flops)


@cache
@torch.no_grad()
def flops_per_s(device: torch.device) -> float:
    """Return the best rate of a large linear layer."""
    side = _SIDES.get(device.type, 1024)
    times_s = []
    layer = Dense(side, side, device=device)
    rows = torch.randn(side, side, device=device)
    for _ in range(10):
        began_s = time.perf_counter()
        layer(rows)[0, 0].item()  # Waits for a GPU.
        times_s.append(time.perf_counter() - began_s)
    return 2 * side**3 / min(times_s)
