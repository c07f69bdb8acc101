"""The one optimiser that every learned part uses."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn


class Adam:
    """torch's Adam with its default settings, over one flat block of memory.

    Small networks spend their time in dispatch, so one fused call for all parameters beats one for
    each. Making a `torch.optim.Adam` would also import the compiler, which takes seconds.
    """

    def __init__(self, named_parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        """Move the parameters into the block, of which they become views.

        Args:
            named_parameters: Already on their final device. If they lie end to end in another
                Adam's block they stay there, so that two Adams can train one network.
        """
        self._parameters = dict(named_parameters)
        self._flat = as_one_block(self._parameters.values())
        self._mean, self._square = torch.zeros_like(self._flat), torch.zeros_like(self._flat)
        self._steps = self._flat.new_zeros(())

    def minimize(self, loss: Tensor, learning_rate: Tensor) -> None:
        """Take one step down the gradient.

        Args:
            loss: A scalar that depends on every parameter.
            learning_rate: A scalar, which a captured step reads anew each time.
        """
        gradients = torch.autograd.grad(loss, list(self._parameters.values()))
        gradient = torch.cat([gradient.flatten() for gradient in gradients])
        self._steps.add_(1)
        descend(self._flat, gradient, self._mean, self._square, self._steps, learning_rate)

    def state(self) -> Mapping[str, Tensor]:
        """Return views of the moments by parameter name, and of the step count."""
        moments = {"exp_avg": self._mean, "exp_avg_sq": self._square}
        return {"step": self._steps} | {
            f"{moment}.{name}": view
            for moment, flat in moments.items()
            for name, view in self._split(flat).items()
        }

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([parameter.numel() for parameter in self._parameters.values()])
        return {
            name: piece.view(parameter.shape)
            for (name, parameter), piece in zip(self._parameters.items(), pieces, strict=True)
        }


def descend(
    flat: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, steps: Tensor, rate: Tensor
) -> None:
    """Run the kernel behind `torch.optim.Adam(fused=True)`.

    Args:
        flat: The parameters, which it changes.
        gradient: Theirs.
        mean: The first moment, which it changes.
        square: The second, likewise.
        steps: How many there have been, with this one.
        rate: The learning rate.
    """
    torch._fused_adam_(
        *([flat], [gradient], [mean], [square], [], [steps]),
        lr=rate,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def as_one_block(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Make parameters into views of one flat tensor, and return that.

    Args:
        parameters: If they already lie end to end, they stay where they are.
    """
    listed = list(parameters)
    tensors, sizes = [each.detach() for each in listed], [each.numel() for each in listed]
    if all(
        one.untyped_storage() is other.untyped_storage()
        and one.storage_offset() + one.numel() == other.storage_offset()
        for one, other in pairwise(tensors)
    ):
        return tensors[0].as_strided([sum(sizes)], [1])
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    for parameter, piece in zip(listed, flat.split(sizes), strict=True):
        parameter.data = piece.view(parameter.shape)
    return flat
