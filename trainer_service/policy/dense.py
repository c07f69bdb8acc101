"""A linear layer whose large matrix products on the CPU go to oneDNN.

torch sends them to MKL, which leaves AVX-512 unused on AMD's processors and takes twice as long.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

_LEAST_ROWS = 32
_LEAST_MULTIPLICATIONS = 2_000_000  # Below this, oneDNN's call overhead cancels the gain.


class Dense(nn.Linear):
    """Gives the results of `nn.Linear`, to within rounding."""

    @override
    def forward(self, input: Tensor) -> Tensor:
        return linear_product(input, self.weight, self.bias)


def linear_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `input @ weight.T + bias` with whichever library is faster."""
    is_exporting = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_exporting or not (input.is_cpu and _is_large(input, weight)):
        return nn.functional.linear(input, weight, bias)
    rows = _product(input.flatten(0, -2), weight, bias)
    return rows.unflatten(0, input.shape[:-1]) if input.ndim > 2 else rows


def _is_large(input: Tensor, weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    has_rows = input.numel() >= _LEAST_ROWS * inputs
    is_large = input.numel() * outputs >= _LEAST_MULTIPLICATIONS
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return has_rows and is_large and is_float32 and _is_onednn_faster()


class _Product(torch.autograd.Function):
    """`rows @ weight.T + bias`. The backward pass is differentiable, for GAIL's penalty."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if not (weight.is_contiguous() or weight.t().is_contiguous()):
            weight = weight.contiguous()  # For any other layout, oneDNN has only a slow kernel.
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return product

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        (gradient,) = gradients
        needs_grad = ctx.needs_input_grad
        return (
            _product(gradient, weight.t(), None) if needs_grad[0] else None,
            _product(gradient.t(), rows.t(), None) if needs_grad[1] else None,
            gradient.sum(dim=0) if needs_grad[2] else None,
        )


_product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _Product.apply


def _is_onednn_faster() -> bool:
    """Decide by the processor and not by a timing, so that runs are reproducible."""
    has_operator = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_operator and torch.backends.cpu.get_cpu_capability() == "AVX512"
