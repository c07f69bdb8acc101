"""SOAP (arXiv 2409.11321): Adam in the eigenbases of each weight matrix's gradients.

A network's features are strongly correlated, so Adam spends its steps on a few directions. In the
eigenbases every direction gets a step of its own size, and each update learns more from its data.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from typing_extensions import override

from trainer_service.compute.adam import Adam
from trainer_service.compute.capture.fused_adam import fused_adam_step
from trainer_service.policy.dense import linear_product

_MEMORY = 0.99  # the weight that the covariances and the second moment keep at each step
_MAX_SIDE = 256  # The cost grows with the cube of a side, so longer sides are not rotated.
_MAX_TWO_SIDED = 128 * 128  # weights
_JITTER = 1e-9  # of a covariance's trace


class _Side:
    """The rows or the columns of a matrix.

    Attributes:
        covariance: [n, n] The running mean of the gradient's products along this side.
        basis: [n, n] Its eigenvectors as of the last `refresh`, one in each column.
    """

    def __init__(self, size: int, axis: int, device: torch.device) -> None:
        self.covariance = torch.zeros(size, size, device=device)
        self.basis = torch.eye(size, device=device)
        self._is_rows = axis == 0

    def observe(self, gradient: Tensor) -> None:
        vectors = gradient if self._is_rows else gradient.t()
        self.covariance.lerp_(linear_product(vectors, vectors), 1 - _MEMORY)

    def rotate(self, matrix: Tensor, basis: Tensor) -> Tensor:
        """Express this side of a matrix in a basis."""
        if self._is_rows:
            return linear_product(basis.t(), matrix.t())
        return linear_product(matrix, basis.t())

    def refresh(self, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        """Compute the basis anew, and carry Adam's moments over to it."""
        covariance = self.covariance.cpu()  # A GPU is slower at eigenvectors of this size.
        if not covariance.trace() > 0:
            return
        scaled = covariance / covariance.trace() + _JITTER * torch.eye(len(covariance))
        with suppress(RuntimeError):  # If the eigenvectors do not converge, the old ones will do.
            basis = torch.linalg.eigh(scaled).eigenvectors.to(self.basis.device)
            change = self.basis.t() @ basis
            exp_avg.copy_(self.rotate(exp_avg, change))
            exp_avg_sq.copy_(self.rotate(exp_avg_sq, change.square()))
            self.basis.copy_(basis)


class SOAP(Adam):
    """The bases start as the identity, in which the moments of a plain `Adam` are valid too."""

    def __init__(
        self, named_parameters: Iterable[tuple[str, nn.Parameter]], *, rotated: Collection[str]
    ) -> None:
        """`rotated` names the weights to rotate. A convolution's counts as [outputs, the rest]."""
        super().__init__(named_parameters)
        self._change = torch.zeros_like(self._flat)
        changes = self._split(self._change)
        self._changes = {name: changes[name].flatten(1) for name in rotated}
        self._sides = {
            name: {
                axis: _Side(matrix.shape[axis], axis, self._flat.device)
                for axis in _rotated_axes(*matrix.shape)
            }
            for name, matrix in self._changes.items()
        }

    @override
    def _apply(self, gradients: Mapping[str, Tensor], learning_rate: Tensor) -> Tensor:
        rotated = torch.cat([each.flatten() for each in self._rotate_gradients(gradients)])
        self._change.zero_()
        moments = self._exp_avg, self._exp_avg_sq
        fused_adam_step(self._change, rotated, *moments, self._step, learning_rate, beta_2=_MEMORY)
        for name, sides in self._sides.items():
            change = self._changes[name]
            for side in sides.values():
                change = side.rotate(change, side.basis.t())
            self._changes[name].copy_(change)
        self._flat.add_(self._change)
        return rotated

    def _rotate_gradients(self, gradients: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, gradient in gradients.items():
            rotated = gradient
            for side in self._sides.get(name, {}).values():
                side.observe(gradient.flatten(1))
                rotated = side.rotate(rotated.flatten(1), side.basis)
            yield rotated

    @override
    def begin_update(self) -> None:
        exp_avg = self._split(self._exp_avg)
        exp_avg_sq = self._split(self._exp_avg_sq)
        for name, sides in self._sides.items():
            for side in sides.values():
                side.refresh(exp_avg[name].flatten(1), exp_avg_sq[name].flatten(1))

    @override
    def state(self) -> Mapping[str, Tensor]:
        state = dict(super().state())
        for name, sides in self._sides.items():
            for axis, side in sides.items():
                state[f"covariance.{axis}.{name}"] = side.covariance
                state[f"basis.{axis}.{name}"] = side.basis
        return state


def _rotated_axes(rows: int, columns: int) -> list[int]:
    """A large matrix can afford one side. Its inputs, the columns, are then the better choice."""
    axes = [axis for axis, size in enumerate((rows, columns)) if size <= _MAX_SIDE]
    return axes if rows * columns <= _MAX_TWO_SIDED else axes[-1:]
